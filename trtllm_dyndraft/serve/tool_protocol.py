"""The request fields for tools, in the layout of /v1/chat/completions."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from trtllm_dyndraft.config.response_format import JsonSchema
from trtllm_dyndraft.serve.output_formats import FUNCTION_NAME_PATTERN

# Chat templates write a name without escaping it.
FunctionName = Annotated[str, Field(pattern=f"^{FUNCTION_NAME_PATTERN}$")]


class FunctionDefinition(BaseModel):
    name: FunctionName
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool | None = Field(None, exclude=True)
    """Whether the arguments must match `parameters` under `tool_choice="auto"` too."""


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class FunctionCall(BaseModel):
    name: FunctionName
    arguments: Annotated[
        str, BeforeValidator(lambda value: json.dumps(value) if isinstance(value, dict) else value)
    ] = ""


class ToolCall(BaseModel):
    """A call in an earlier assistant message."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ToolChoice(BaseModel):
    """Every form of `tool_choice`, as a mode and a subset of the tools."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: list[Tool] | None = None
    """The tools that may be called, by name. None allows all."""
    is_named: bool = False
    """Whether the request names one function, which is called exactly once."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_choice(cls, choice: Any) -> Any:
        match choice:
            case "none" | "auto" | "required":
                return {"mode": choice}
            case {"type": "function", "function": dict()}:
                return {"mode": "required", "tools": [choice], "is_named": True}
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}:
                return {"mode": mode, "tools": tools}
        raise ValueError(
            'expected "none", "auto", "required", {"type": "function", "function": {"name": ...}} '
            'or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": ...}}'
        )
