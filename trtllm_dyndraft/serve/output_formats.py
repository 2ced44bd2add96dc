"""The text formats in which models write tool calls and reasoning."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import regex

FUNCTION_NAME_PATTERN = r"[A-Za-z0-9_.:-]{1,128}"
THINK_START, THINK_END = "<think>", "</think>"
REASONING_PARSERS = {"auto": False, "qwen3": False, "deepseek-r1": True, "qwen3_5": True}
"""For each `--reasoning_parser`, whether output starts as reasoning even without `THINK_START`."""

_SPACE = r"\s{0,32}"  # Bounded, because a stream buffers text while it may still match.
CALL_HEADER = regex.compile(
    rf'{_SPACE}"name"{_SPACE}:{_SPACE}"({FUNCTION_NAME_PATTERN})"{_SPACE},'
    rf'{_SPACE}"(?:arguments|parameters)"{_SPACE}:{_SPACE}\{{'
)
"""The text between a call's opening brace and its first argument, in the usual key order."""


def split_markup(text: str) -> list[str]:
    """Split `text` into tags, JSON strings and single characters."""
    return regex.findall(r'(?s)</?\w+>|\[\w+\]|"[^"]*"|.', text)


@functools.cache
def compile_markup(text: str) -> regex.Pattern[str]:
    """Return a pattern for `text` that allows whitespace before each of its parts."""
    parts = [part for part in split_markup(text) if not part.isspace()]
    return regex.compile("".join(_SPACE + regex.escape(part) for part in parts))


@dataclass(frozen=True)
class ToolFormat:
    """Calls are JSON objects, written as `start`, the calls joined by `separator`, and `end`."""

    start: str
    """If empty, calls are recognised only at the start of the response."""
    separator: str
    end: str
    arguments_key: str = "arguments"
    has_one_call_per_message: bool = False
    """Whether the chat template rejects a message with several calls."""
    has_short_ids: bool = False
    """Whether the chat template requires call ids of nine letters and digits."""

    @property
    def start_tag(self) -> str:
        return split_markup(self.start)[0] if self.start else ""


TOOL_FORMATS = {
    "qwen3": ToolFormat("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "mistral": ToolFormat("[TOOL_CALLS] [", ", ", "]", has_short_ids=True),
    "llama3": ToolFormat("", "; ", "", "parameters", has_one_call_per_message=True),
}
"""The format of each `--tool_parser`."""
DEFAULT_TOOL_FORMAT = TOOL_FORMATS["qwen3"]
