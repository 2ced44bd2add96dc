"""Splits one choice's text into reasoning, content and tool calls, as it arrives."""

from __future__ import annotations

import json
import secrets
import string
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from typing import Literal

import pydantic_core
import regex

from trtllm_dyndraft.serve.output_formats import (
    CALL_HEADER,
    THINK_END,
    THINK_START,
    ToolFormat,
    compile_markup,
)

CALL_ID_LEN = 9  # Mistral's templates accept no other length.

_JSON_STRUCTURE = regex.compile(r'(?s)\\.?|["{}]')
_NON_SPACE = regex.compile(r"\S")
_NO_MATCH = regex.compile(r"(?!)")

type SegmentKind = Literal["reasoning", "content", "call"]
type _Parse[T] = Generator[None, None, T]
"""A parsing step. It yields whenever it needs more text."""


@dataclass(slots=True)
class Segment:
    """A part of the output. The text of a call is a part of its JSON arguments."""

    kind: SegmentKind
    text: str
    name: str | None = None
    """The function's name, in the first segment of each call."""


@dataclass(frozen=True)
class OutputSyntax:
    """What one request's output may contain."""

    has_reasoning: bool = False
    starts_in_reasoning: bool = False
    tool_format: ToolFormat | None = None
    function_names: Collection[str] = field(default_factory=frozenset)
    allows_parallel_calls: bool = True
    strips_eos_token: bool = False
    """Whether special tokens are decoded only for `tags`, so the EOS token's text is removed."""

    @property
    def tags(self) -> list[str]:
        """The tags that the parser must see, even if they are special tokens."""
        tags = [THINK_START, THINK_END] if self.has_reasoning else []
        return [*tags, self.tool_format.start_tag] if self.tool_format else tags


def generate_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LEN))


class OutputParser:
    """The merged segments do not depend on how the text is split into chunks.

    Text that is not a call to one of `function_names` is content. A call is streamed if its name
    precedes its arguments, and is otherwise emitted whole.
    """

    def __init__(self, syntax: OutputSyntax) -> None:
        self._num_calls = 0
        self._syntax = syntax
        self._text, self._position, self._is_final = "", 0, False
        self._segments: list[Segment] = []
        self._steps = self._parse_output()

    def parse_chunk(self, text: str, finish_reason: str | None) -> list[Segment]:
        """Return the segments that `text` completes, and after the last chunk, the buffered text.

        If a length limit ends a sequence of calls, the buffered text is markup, and is dropped.
        """
        self._text, self._position = self._text[self._position :] + text, 0
        next(self._steps)
        if finish_reason and not (finish_reason == "length" and self._num_calls):
            self._is_final = True
            next(self._steps, None)
        segments, self._segments = self._segments, []
        return segments

    def _parse_output(self) -> _Parse[None]:
        syntax = self._syntax
        if syntax.has_reasoning and (
            (yield from self._match_markup(THINK_START)) or syntax.starts_in_reasoning
        ):
            yield from self._skip_whitespace()
            yield from self._emit_until(compile_markup(THINK_END), "reasoning")
            yield from self._skip_whitespace()
        if (tool_format := syntax.tool_format) and tool_format.start:
            start_pattern = compile_markup(tool_format.start + "{")
            while opening := (yield from self._emit_until(start_pattern, "content")):
                yield from self._parse_calls(tool_format, opening)
        elif tool_format and (opening := (yield from self._match_markup("{"))):
            yield from self._parse_calls(tool_format, opening)
        yield from self._emit_until(_NO_MATCH, "content")

    def _parse_calls(self, tool_format: ToolFormat, opening: str) -> _Parse[None]:
        """Parse consecutive calls. `opening` is the consumed text, up to a call's opening brace."""
        while (yield from self._parse_call(opening)):
            if not (opening := (yield from self._match_markup(tool_format.separator + "{"))):
                yield from self._match_markup(tool_format.end)
                yield from self._skip_whitespace()
                return

    def _parse_call(self, opening: str) -> _Parse[bool]:
        """Parse one JSON object, and return whether it was a call."""
        header = yield from self._match_pattern(CALL_HEADER)
        if header and header[1] in self._syntax.function_names:
            self._start_call(header[1], "{")
            yield from self._read_object(self._emit_arguments)
            if (yield from self._match_markup(",")):  # Other keys, such as Mistral's "id".
                yield from self._read_object(lambda _: None)
            else:
                yield from self._match_markup("}")
            return True
        parts = [header[0]] if header else []
        yield from self._read_object(parts.append, depth=2 if header else 1)
        body = "".join(parts)
        if call := _decode_call("{" + body, self._syntax.function_names):
            self._start_call(*call)
        else:
            self._emit_text("content", opening + body)
        return call is not None

    def _read_object(self, consume: Callable[[str], object], depth: int = 1) -> _Parse[None]:
        """Pass text to `consume` until `depth` open JSON objects are closed, or the text ends."""
        is_in_string = False
        while True:
            end = len(self._text)
            for match in _JSON_STRUCTURE.finditer(self._text, self._position):
                if match[0] == "\\" and not self._is_final:  # The escaped character is yet to come.
                    end -= 1
                elif match[0] == '"':
                    is_in_string = not is_in_string
                elif not is_in_string and not (depth := depth + {"{": 1, "}": -1}.get(match[0], 0)):
                    end = match.end()
                    break
            consume(self._take_text(end))
            if not depth or self._is_final:
                return
            yield

    def _match_pattern(self, pattern: regex.Pattern[str]) -> _Parse[regex.Match[str] | None]:
        """Consume `pattern` if the text continues with it."""
        while match := pattern.match(self._text, self._position, partial=not self._is_final):
            if not match.partial:
                self._position = match.end()
                break
            yield
        return match

    def _match_markup(self, markup: str) -> _Parse[str]:
        match = yield from self._match_pattern(compile_markup(markup))
        return match[0] if match else ""

    def _emit_until(self, pattern: regex.Pattern[str], kind: SegmentKind) -> _Parse[str]:
        """Emit the text before `pattern`. Consume and return the match, or "" if there is none."""
        while True:
            match = pattern.search(self._text, self._position, partial=not self._is_final)
            self._emit_text(kind, self._take_text(match.start() if match else len(self._text)))
            if match and not match.partial:
                return self._take_text(match.end())
            if self._is_final:
                return ""
            yield

    def _skip_whitespace(self) -> _Parse[None]:
        while not (match := _NON_SPACE.search(self._text, self._position)) and not self._is_final:
            self._position = len(self._text)
            yield
        self._position = match.start() if match else len(self._text)

    def _take_text(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        return text

    def _start_call(self, name: str, arguments: str) -> None:
        self._num_calls += 1
        self._emit_arguments(arguments, name)

    def _emit_arguments(self, text: str, name: str | None = None) -> None:
        if self._num_calls == 1 or self._syntax.allows_parallel_calls:
            self._emit_text("call", text, name)

    def _emit_text(self, kind: SegmentKind, text: str, name: str | None = None) -> None:
        if text:
            self._segments.append(Segment(kind, text, name))


def _decode_call(text: str, function_names: Collection[str]) -> tuple[str, str] | None:
    """Return the name and the JSON arguments of the call in `text`, if it is one."""
    try:
        fields = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters", {}))
    is_call = isinstance(name, str) and name in function_names and isinstance(arguments, dict)
    has_only_call_keys = fields.keys() <= {"name", "arguments", "parameters", "id", "type"}
    if is_call and has_only_call_keys:
        return name, json.dumps(arguments, ensure_ascii=False)
    return None
