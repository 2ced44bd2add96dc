"""The bodies of completion and chat requests, and their conversion to `SamplingParams`."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Any, Self

import pydantic_core
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    StrictInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from trtllm_dyndraft.config.response_format import ResponseFormat
from trtllm_dyndraft.config.sampling import MAX_LOGPROBS, SamplingParams
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.request_fields import check_unimplemented_field
from trtllm_dyndraft.serve.tool_protocol import (
    FunctionDefinition,
    Tool,
    ToolCall,
    ToolChoice,
)

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_LISTED_TOKENS = 1024
MAX_SALT_CHARS = 1024
MAX_VALUES = 16_384
"""The most JSON values in one field, a prompt's token ids aside. Checking them holds the GIL."""

_SAMPLING_FIELDS = frozenset(SamplingParams.model_fields) - {
    "end_id",
    "guided_decoding",
    "logprobs_mode",
    "prompt_logprobs",
}

Int64 = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]  # The engine channel's integer range.
TokenIds = Annotated[list[Int64], Field(fail_fast=True)]
Prompt = str | list[int]

_TOKEN_IDS = TypeAdapter(TokenIds)


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected an integer, not {str(value).lower()}")
    return value


Count = Annotated[int, BeforeValidator(_reject_boolean)]
PositiveCount = Annotated[PositiveInt, BeforeValidator(_reject_boolean)]


def _is_too_large(key: str, value: Any) -> bool:
    if key in ("prompt", "prompt_token_ids"):
        return isinstance(value, list) and len(value) > MAX_VALUES and type(value[0]) is not int
    values = [value]
    for item in values:
        if isinstance(item, list | dict):
            if len(values) + len(item) > MAX_VALUES:
                return True
            values += item.values() if isinstance(item, dict) else item
    return False


class StreamOptions(BaseModel):
    """Where a stream reports usage: in a last chunk of its own, and in every chunk."""

    model_config = ConfigDict(extra="forbid")

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = False


class GenerationRequest(BaseModel):
    """The fields of every endpoint. `SamplingParams` validates its own, which are extras here."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    """Not checked, as in trtllm-serve: a server has one model."""
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    n: PositiveCount = 1
    best_of: PositiveCount | None = None
    response_format: ResponseFormat = ResponseFormat()
    cache_salt: str | None = Field(None, pattern=r"\S", max_length=MAX_SALT_CHARS)
    # The engine thread processes these at every token, so their size affects all requests.
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]],
        Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
        BeforeValidator(_wrap_string),
    ] = []
    stop_token_ids: TokenIds = Field([], max_length=MAX_LISTED_TOKENS)
    logit_bias: dict[str, Any] = Field({}, max_length=MAX_LISTED_TOKENS)

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        """Read a JSON body, in which null means the default."""
        try:
            fields = pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError("the body must be a JSON object")
        for key, value in fields.items():
            if _is_too_large(key, value):
                raise ApiError(f"{key:.100} holds more than {MAX_VALUES} values", key[:100])
        return cls.from_fields({key: value for key, value in fields.items() if value is not None})

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        implemented_names = cls.model_fields.keys() | _SAMPLING_FIELDS
        for key in [key for key in fields if key not in implemented_names]:
            check_unimplemented_field(key, fields.pop(key), implemented_names)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ApiError.from_validation_error(error) from None

    @property
    def num_prompts(self) -> int:
        return 1

    @property
    def is_prompt_only(self) -> bool:
        """Whether no output is requested. The engine still generates a token, which is dropped."""
        return False

    @property
    def field_aliases(self) -> dict[str, str]:
        """The request's name for each field that the engine names differently."""
        return {"guided_decoding": "response_format"}

    def clear_inputs(self) -> None:
        """Free the inputs of the prompt, once it is tokenised."""

    def to_sampling_params(self) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise ApiError(
                f"best_of={self.best_of} with n={self.n} is not supported by the embedded engine",
                "best_of",
            )
        # Unlike the Python API, HTTP samples by default and may use the rest of the context.
        defaults = {"temperature": 1.0, "max_tokens": None}
        given = {key: value for key, value in self if key in _SAMPLING_FIELDS}
        if given.get("top_k") == -1:  # vLLM's and SGLang's value for no limit.
            del given["top_k"]
        try:
            given["guided_decoding"] = self.response_format.to_guided_decoding()
            return SamplingParams.model_validate(defaults | given | self._get_sampling_overrides())
        except ValidationError as error:
            raise ApiError.from_validation_error(error) from None

    def _get_sampling_overrides(self) -> dict[str, Any]:
        """Return the sampling parameters that this endpoint encodes differently."""
        return {}


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: list[Prompt]
    echo: bool = False

    @field_validator("prompt", mode="plain")
    @classmethod
    def _parse_prompts(cls, value: Any) -> list[Prompt]:
        is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
        try:
            return [
                prompt if isinstance(prompt, str) else _TOKEN_IDS.validate_python(prompt)
                for prompt in (value if is_batch else [value])
            ]
        except ValidationError:
            raise ValueError(
                "expected a string, a list of token ids, or a list of either"
            ) from None

    @property
    def num_prompts(self) -> int:
        return len(self.prompt)

    @property
    def is_prompt_only(self) -> bool:
        max_tokens = (self.model_extra or {}).get("max_tokens")
        return self.echo and max_tokens == 0 and max_tokens is not False

    def _get_sampling_overrides(self) -> dict[str, Any]:
        return {"max_tokens": 1, "min_tokens": None} if self.is_prompt_only else {}

    def to_sampling_params(self) -> SamplingParams:
        params = super().to_sampling_params()
        if self.echo:
            params.prompt_logprobs = params.logprobs
        return params


class ChatMessage(BaseModel):
    """One turn of a chat. Other keys, such as `name`, go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    function_call: Any = Field(None, exclude=True)
    audio: Any = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_calls_without_content(cls, message: Any) -> Any:
        if not (isinstance(message, dict) and message.get("tool_calls")):
            return message
        if message.get("role") != "assistant":
            raise ValueError("only an assistant message may have tool_calls")
        return {"content": ""} | message

    @model_validator(mode="before")
    @classmethod
    def _move_refusal_to_content(cls, message: Any) -> Any:
        """An assistant's refusal is the text of its turn, and templates read only `content`."""
        if not isinstance(message, dict) or not (refusal := message.get("refusal")):
            return message
        parts = _wrap_string(message.get("content") or [])
        if not isinstance(parts, list):
            return message
        return message | {"content": [*parts, refusal], "refusal": None}

    @field_validator("role")
    @classmethod
    def _check_role(cls, role: str) -> str:
        if role == "function":
            raise ValueError("the role 'function' is deprecated: use 'tool'")
        return role

    @field_validator("function_call")
    @classmethod
    def _reject_function_call(cls, call: Any) -> None:
        if call:
            raise ValueError("function_call is deprecated: use tool_calls")

    @field_validator("audio")
    @classmethod
    def _reject_audio(cls, audio: Any) -> None:
        if audio:
            raise ValueError("audio is not supported by the embedded engine")

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        texts = []
        for part in content:
            match part:
                case (
                    {"type": "text" | "input_text" | "output_text", "text": str(text)}
                    | {"type": "refusal", "refusal": str(text)}
                    | str(text)
                ):
                    texts.append(text)
                case _:
                    raise ValueError(
                        "images, audio and files are not supported by the embedded engine: "
                        'each part must be {"type": "text", "text": ...}'
                    )
        return "\n".join(texts)


class ChatRequest(GenerationRequest):
    """The body of /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    prompt_token_ids: TokenIds | None = None
    """If set, the prompt: `messages` is not rendered."""
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: Count = Field(0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: Annotated[list[dict[str, str]], Field(fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice.model_validate("auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Any = None
    """Only "none", which sets the template's `enable_thinking` to false."""

    @field_validator("reasoning_effort")
    @classmethod
    def _check_reasoning_effort(cls, effort: Any) -> Any:
        check_unimplemented_field("reasoning_effort", effort, ())
        return effort

    @model_validator(mode="after")
    def _check_tool_names(self) -> Self:
        counts = Counter(tool.function.name for tool in self.tools)
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise ApiError(f"tools has several functions named {duplicates[0]!r}", "tools")
        for tool in self.tool_choice.tools or ():
            if (name := tool.function.name) not in counts:
                raise ApiError(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
        if self.tool_choice.mode == "required" and not self.get_functions():
            raise ApiError('tool_choice="required" needs at least one tool', "tool_choice")
        return self

    def get_functions(self) -> list[FunctionDefinition]:
        """Return the functions that `tool_choice` allows the model to call."""
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        allowed = self.tools if choice.tools is None else choice.tools
        names = {tool.function.name for tool in allowed}
        return [tool.function for tool in self.tools if tool.function.name in names]

    def clear_inputs(self) -> None:
        self.messages, self.documents, self.chat_template_kwargs = [], None, {}

    @property
    def field_aliases(self) -> dict[str, str]:
        return {
            "prompt": "messages" if self.prompt_token_ids is None else "prompt_token_ids",
            "guided_decoding": "tools" if self.get_functions() else "response_format",
        }

    def _get_sampling_overrides(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs=true", "top_logprobs")
        params = {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens:
            params["max_tokens"] = self.max_completion_tokens
        return params
