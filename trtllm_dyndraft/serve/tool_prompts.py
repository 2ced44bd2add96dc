"""Adapts tool definitions, calls and results to a chat template."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import jinja2
import pydantic_core

from trtllm_dyndraft.serve.output_formats import (
    CALL_HEADER,
    DEFAULT_TOOL_FORMAT,
    TOOL_FORMATS,
    ToolFormat,
    compile_markup,
)
from trtllm_dyndraft.serve.output_parser import CALL_ID_LEN

type Fields = dict[str, Any]

_to_json = functools.partial(json.dumps, ensure_ascii=False)
_SAMPLE_NAME = "sample_function"
_SAMPLE_FUNCTION = {
    "name": _SAMPLE_NAME,
    "description": "A sample.",
    "parameters": {"type": "object", "properties": {}},
}


@dataclass(frozen=True)
class ToolPrompter:
    """The tool support of one chat template."""

    is_native: bool
    """Whether the template renders tools. Otherwise they are written into ordinary messages."""
    tool_format: ToolFormat | None
    """The format of the model's calls, or None if the template has one that no parser reads."""

    @classmethod
    def from_template(
        cls, tokenizer: Any, chat_template: str | None, tool_parser: str
    ) -> ToolPrompter:
        """With `tool_parser="auto"`, select the format in which the template renders a call."""
        question = {"role": "user", "content": "text"}
        call = {"id": "0" * CALL_ID_LEN, "function": {"name": _SAMPLE_NAME, "arguments": {}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call | {"type": "function"}]}
        is_native = _SAMPLE_NAME in _render_sample(tokenizer, chat_template, [question])
        if tool_parser != "auto" or not is_native:
            return cls(is_native, TOOL_FORMATS.get(tool_parser, DEFAULT_TOOL_FORMAT))
        text = _render_sample(tokenizer, chat_template, [question, reply])
        formats = (entry for entry in TOOL_FORMATS.values() if _contains_call(text, entry))
        return cls(True, next(formats, None))

    def prepare_inputs(
        self, messages: list[Fields], tools: list[Fields]
    ) -> tuple[list[Fields], list[Fields] | None]:
        """Return the `messages` and the `tools` for the template."""
        messages = [part for message in messages for part in self._convert_message(message)]
        if self.is_native or not tools:
            return messages, tools or None
        example = self._format_calls([{"name": "NAME", "arguments": {"KEY": "VALUE"}}])
        definitions = "\n".join(_to_json(tool["function"]) for tool in tools)
        text = f"You can call these functions:\n{definitions}\n\nTo call one, write:\n{example}"
        if messages[0]["role"] in ("system", "developer"):
            text = f"{messages.pop(0)['content']}\n\n{text}"
        return [{"role": "system", "content": text}, *messages], None

    def _convert_message(self, message: Fields) -> list[Fields]:
        if message["role"] == "tool":
            if not self.is_native:
                return [{"role": "user", "content": _to_json({"tool_result": message["content"]})}]
            return [message | {"tool_call_id": self._convert_id(message.get("tool_call_id", ""))}]
        calls = [self._convert_call(call) for call in message.pop("tool_calls", ())]
        if not calls:
            return [message]
        if not self.is_native:
            text = self._format_calls([call["function"] for call in calls])
            return [message | {"content": f"{message['content']}\n{text}".lstrip("\n")}]
        if self.tool_format and self.tool_format.has_one_call_per_message:
            return [message | {"tool_calls": [call]} for call in calls]
        return [message | {"tool_calls": calls}]

    def _convert_call(self, call: Fields) -> Fields:
        """Templates expect decoded arguments. Invalid JSON, which a model may write, stays text."""
        arguments = call["function"]["arguments"] or "{}"
        with contextlib.suppress(ValueError):
            arguments = pydantic_core.from_json(arguments, allow_inf_nan=False)
        function = call["function"] | {"arguments": arguments}
        return call | {"id": self._convert_id(call.get("id", "")), "function": function}

    def _convert_id(self, call_id: str) -> str:
        if self.tool_format and self.tool_format.has_short_ids:
            return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LEN]
        return call_id

    def _format_calls(self, functions: list[Fields]) -> str:
        tool_format = self.tool_format or DEFAULT_TOOL_FORMAT
        calls = (
            _to_json({"name": function["name"], tool_format.arguments_key: function["arguments"]})
            for function in functions
        )
        return tool_format.start + tool_format.separator.join(calls) + tool_format.end


def _render_sample(tokenizer: Any, chat_template: str | None, messages: list[Fields]) -> str:
    tools = [{"type": "function", "function": _SAMPLE_FUNCTION}]
    with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError, LookupError):
        return tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=chat_template, tokenize=False
        )
    return ""


def _contains_call(text: str, tool_format: ToolFormat) -> bool:
    headers = (
        CALL_HEADER.match(text, opening.end())
        for opening in compile_markup(tool_format.start + "{").finditer(text)
    )
    key = f'"{tool_format.arguments_key}"'
    return any(header and header[1] == _SAMPLE_NAME and key in header[0] for header in headers)
