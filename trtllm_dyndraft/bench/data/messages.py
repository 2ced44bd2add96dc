"""Converts the conversation formats of data files to OpenAI messages with text content."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from trtllm_dyndraft.bench.data.rows import Row, is_empty

type Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function", "ipython")
_ROLE_ALIASES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot", "function_call"), "assistant"
)
_OPTIONAL_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
# Model inputs that a sample cannot carry. Ignoring one would measure a different request.
_UNSUPPORTED_FIELDS = frozenset(
    {"tools", "functions", "documents", "lora_request", "media_paths", "multi_modal_data"}
    | {"image", "images", "image_url", "audio", "audios", "video", "videos"}
)


def reject_unsupported_fields(row: Row, fields: Mapping[str, Any]) -> None:
    """Raise if `fields`, which is `row` or one of its messages, has a non-text model input."""
    for name in sorted(_UNSUPPORTED_FIELDS.intersection(fields)):
        if not is_empty(fields[name]) and fields[name] != "[]":
            raise row.make_error(
                f"{name} is not supported, since prompts are text or token ids: "
                "remove the field, or select fields with --prompt-template"
            )


def parse_message(row: Row, field_name: str, entry: Any) -> Message:
    """Convert one `{role, content}` or ShareGPT `{from, value}` entry of `row[field_name]`."""
    fields = Row(row.location, entry if isinstance(entry, dict) else {})
    role = fields.get("role") or fields.get("from")
    content = fields.get("content")
    if content is None:
        content = fields.get("value", "" if fields.get("tool_calls") else None)
    if not isinstance(role, str) or content is None:
        raise row.make_error(
            f"each entry of {field_name} needs role and content, or from and value, "
            f"got {reprlib.repr(entry)}"
        )
    role = role.strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise row.make_error(
            f"{field_name} has the role {role!r}, expected one of {', '.join(_ROLES)}"
        )
    reject_unsupported_fields(row, fields)
    optional = {key: fields[key] for key in _OPTIONAL_KEYS if fields.get(key)}
    return {"role": role, "content": parse_content(row, field_name, content), **optional}


def parse_content(row: Row, field_name: str, content: Any) -> str:
    """Return the text of a string, or of a list of strings or OpenAI content parts."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        is_text_part = isinstance(part, dict) and str(part.get("type", "text")).endswith("text")
        text = part.get("text") if is_text_part else part
        if not isinstance(text, str):
            raise row.make_error(
                f"{field_name} must contain only text, got {reprlib.repr(part)}: "
                "remove it, or select fields with --prompt-template"
            )
        texts.append(text)
    return "\n".join(texts)


def parse_history(row: Row, field_name: str, entries: Any) -> list[Message]:
    """Convert earlier turns, given as messages or as `[question, reply]` pairs."""
    messages = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if isinstance(entry, list) and len(entry) == 2:
            messages += [
                {"role": role, "content": parse_content(row, field_name, content)}
                for role, content in zip(("user", "assistant"), entry, strict=True)
            ]
        else:
            messages.append(parse_message(row, field_name, entry))
    return messages
