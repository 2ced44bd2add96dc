"""OpenAI's `response_format`, and its conversion to `GuidedDecodingParams`."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trtllm_dyndraft.config.sampling import GuidedDecodingParams

type JsonSchema = dict[str, Any]


def fix_whitespace(schema: JsonSchema) -> JsonSchema:
    """Return `schema` with one layout for its JSON, so that a model cannot loop on whitespace."""
    options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return {"x-guidance": options} | schema


class NamedSchema(BaseModel):
    """OpenAI's wrapper of a schema. The schema is enforced whatever its `strict` says."""

    schema_: JsonSchema = Field(alias="schema")


class ResponseFormat(BaseModel):
    """`json`, `regex` and `ebnf` are trtllm-serve's types."""

    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf"] = "text"
    json_schema: NamedSchema | None = None
    schema_: JsonSchema | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None

    @model_validator(mode="after")
    def _check_fields_match_type(self) -> Self:
        fields = self.model_dump(by_alias=True, exclude_none=True).keys() - {"type"}
        name = {"text": None, "json_object": None, "json": "schema"}.get(self.type, self.type)
        if name and name not in fields:
            raise ValueError(f"type {self.type!r} needs the field {name!r}")
        if unused := fields - {name}:
            raise ValueError(f"type {self.type!r} does not take the field {min(unused)!r}")
        return self

    def get_json_schema(self) -> JsonSchema | None:
        """Return the schema of a JSON type, or None for the other types."""
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_object":
            schema = {"type": "object"}
        return None if schema is None else fix_whitespace(schema)

    def to_guided_decoding(self) -> GuidedDecodingParams | None:
        if self.type == "text":
            return None
        return GuidedDecodingParams(
            json=self.get_json_schema(), regex=self.regex, grammar=self.ebnf
        )
