"""Converts the body of a stateless /v1/responses request to a chat request."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

from pydantic import PrivateAttr

from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.protocol import ChatRequest

type Fields = dict[str, Any]

_UNIMPLEMENTED_FIELDS: dict[str, Container[Any]] = {
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "include": ([], ["reasoning.encrypted_content"]),
    "previous_response_id": (),
    "prompt": (),
    "store": (False, True),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
"""For each field, the values that do not affect the output."""
_FIELD_ALIASES = {
    "prompt": "input",
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
_CHAT_ONLY_FIELDS = (*_FIELD_ALIASES.keys() - {"prompt"}, "n", "logprobs")
_ECHOED_DEFAULTS: Fields = {
    **dict.fromkeys(["instructions", "max_output_tokens", "metadata", "reasoning", "text"]),
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}


class ResponsesRequest(ChatRequest):
    """The body of /v1/responses."""

    _echoed_fields: Fields = PrivateAttr(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: Fields) -> ResponsesRequest:
        echoed_fields = {key: fields.get(key, value) for key, value in _ECHOED_DEFAULTS.items()}
        chat_fields = _convert_fields(fields)
        try:
            request = super().from_fields(chat_fields)
        except ApiError as error:  # Items and messages have different indices.
            param = re.sub(r"^messages\b.*", "messages", error.param or "") or None
            message = error.message.replace(error.param or "", param or "", 1)
            raise ApiError(message, param).rename_fields(_FIELD_ALIASES) from None
        request._echoed_fields = echoed_fields
        return request

    @property
    def echoed_fields(self) -> Fields:
        """The request's settings, which the response repeats."""
        return self._echoed_fields

    @property
    def field_aliases(self) -> dict[str, str]:
        aliases = super().field_aliases | _FIELD_ALIASES
        return {name: _FIELD_ALIASES.get(alias, alias) for name, alias in aliases.items()}


def _convert_fields(fields: Fields) -> Fields:
    for name in _CHAT_ONLY_FIELDS:
        if name in fields:
            raise ApiError(f"{name} is a field of /v1/chat/completions, not of /v1/responses", name)
    for name, accepted_values in _UNIMPLEMENTED_FIELDS.items():
        if name in fields and (value := fields.pop(name)) not in accepted_values:
            raise ApiError(
                f"{name}={value!r:.100} is not supported by the embedded engine, which stores no "
                "responses: send the whole conversation in input",
                name,
            )
    fields.pop("max_tool_calls", None)  # It limits built-in tools only.
    messages = _convert_input(fields.pop("input", None))
    if instructions := fields.pop("instructions", None):
        messages.insert(0, {"role": "system", "content": instructions})
    response_format = _pop_option(fields, "text", "format")
    if isinstance(response_format, dict) and response_format.get("type") == "json_schema":
        response_format = {"type": "json_schema", "json_schema": response_format}
    converted = {
        "messages": messages,
        "max_completion_tokens": fields.pop("max_output_tokens", None),
        "reasoning_effort": _pop_option(fields, "reasoning", "effort"),
        "response_format": response_format,
        "tools": _nest_functions(fields.pop("tools", None)),
        "tool_choice": _nest_functions(fields.pop("tool_choice", None)),
    }
    return fields | {key: value for key, value in converted.items() if value is not None}


def _pop_option(fields: Fields, name: str, key: str) -> Any:
    """Remove the object `fields[name]` and return its `key`. Its other keys are hints."""
    if not isinstance(options := fields.pop(name, {}), dict):
        raise ApiError(f"{name} must be an object, not {options!r:.100}", name)
    return options.get(key)


def _nest_functions(value: Any) -> Any:
    """Convert `tools` or `tool_choice`, which are flat here, to the layout of a chat."""
    match value:
        case list():
            return [_nest_functions(item) for item in value]
        case {"type": "function", **function}:
            return {"type": "function", "function": function}
        case {"type": "allowed_tools", "mode": mode, "tools": tools}:
            allowed_tools = {"mode": mode, "tools": _nest_functions(tools)}
            return {"type": "allowed_tools", "allowed_tools": allowed_tools}
    return value


def _convert_input(items: Any) -> list[Fields]:
    """Return chat messages. One assistant message holds a turn's reasoning, text and calls."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise ApiError("input must be a string or a list of items", "input")
    messages: list[Fields] = []

    def get_assistant_message(*absent_keys: str) -> Fields:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, absent_keys)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}:
                call = {"id": call_id, "function": {"name": name, "arguments": text}}
                get_assistant_message().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
            case {"type": "reasoning", "content": [{"text": str(text)}]}:
                message = get_assistant_message("reasoning_content", "content", "tool_calls")
                message["reasoning_content"] = text
            case {"type": "reasoning"}:  # A summary or encrypted content, from another server.
                pass
            case {"role": "assistant", "content": content}:
                get_assistant_message("content", "tool_calls")["content"] = content
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case _:
                param = f"input[{index}]"
                raise ApiError(
                    f"{param} must be a message, a function_call, a function_call_output or a "
                    "reasoning item, with all of its fields",
                    param,
                )
    return messages
