"""The sampling and stopping parameters of one request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass

from trtllm_dyndraft.config.base import ConfigBase
from trtllm_dyndraft.config.speculative import AcceptanceRates
from trtllm_dyndraft.config.upstream_fields import SAMPLING_PARAMS

MAX_LOGPROBS = 20
"""The embedded engine's limit on `logprobs` and `prompt_logprobs`. TensorRT-LLM checks its own."""

StopString = Annotated[str, Field(min_length=1)]


class RequestError(ValueError):
    """One request cannot run, or has failed. `param` names the invalid field, if any."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


@dataclass(config=ConfigDict(extra="forbid", revalidate_instances="always"))
class GuidedDecodingParams:
    """A constraint on the output text. At most one field is set."""

    json: str | dict[str, Any] | type[BaseModel] | None = None
    """A JSON schema. A pydantic model is converted to its schema."""
    regex: str | None = None
    grammar: str | None = None
    """A context-free grammar, in llguidance's Lark syntax or in GBNF."""
    json_object: bool = False
    structural_tag: str | None = None
    """Only for TensorRT-LLM's xgrammar back end."""

    @field_validator("json", mode="before")
    @classmethod
    def _convert_model_to_schema(cls, value: Any) -> Any:
        return value.model_json_schema() if hasattr(value, "model_json_schema") else value

    @model_validator(mode="after")
    def _reject_multiple_guides(self) -> Self:
        if len(names := self.guide_names) > 1:
            raise ValueError(f"{' and '.join(names)} are set: a request takes only one of them")
        return self

    @property
    def guide_names(self) -> list[str]:
        """The names of the fields that are set."""
        return [name for name, value in vars(self).items() if value not in (None, False)]


class SamplingParams(ConfigBase):
    """Settings of one request. Without temperature, top_k, top_p or min_p, it is greedy."""

    max_tokens: PositiveInt | None = 32
    """Clamped to the remaining context length, which None selects."""
    min_tokens: NonNegativeInt | None = None
    n: PositiveInt = 1
    seed: int | None = None

    temperature: FiniteFloat | None = Field(None, ge=0)
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    logit_bias: dict[int, Annotated[float, Field(lt=float("inf"))]] | None = None
    repetition_penalty: FiniteFloat | None = Field(None, gt=0)
    presence_penalty: FiniteFloat | None = None
    frequency_penalty: FiniteFloat | None = None
    prompt_ignore_length: int | None = None
    """Leading prompt tokens that the presence and frequency penalties skip. At most 0: none."""
    guided_decoding: GuidedDecodingParams | None = None

    logprobs: NonNegativeInt | None = None
    """Report each emitted token's logprob, and those of this many top tokens."""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    prompt_logprobs: NonNegativeInt | None = None
    """Report each prompt token's raw logprob, and those of this many top tokens."""

    end_id: int | None = None
    stop: StopString | list[StopString] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False

    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True

    max_draft_len: NonNegativeInt | None = None
    """A cap on this request's draft tokens in a step. 0 opts out of speculation."""
    synthetic_acceptance_rates: AcceptanceRates | None = None
    """This request's rates under `rejection_sample_method="synthetic"`."""

    upstream_fields = SAMPLING_PARAMS

    @model_validator(mode="before")
    @classmethod
    def _convert_boolean_logprobs(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and isinstance(values.get("logprobs"), bool):
            return {**values, "logprobs": 0 if values["logprobs"] else None}
        return values

    @property
    def effective_temperature(self) -> float:
        """The temperature that sampling uses, or 0 where the settings imply greedy decoding."""
        if self.top_k == 1 or self.top_p == 0 or self.min_p == 1:
            return 0.0
        if self.temperature is not None:
            return self.temperature
        return float(self.top_k is not None or self.top_p is not None or bool(self.min_p))

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []
