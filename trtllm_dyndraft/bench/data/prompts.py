"""Builds the prompt from the fields of a row of a user's file or a hub data set."""

from __future__ import annotations

import json
import re
import reprlib
import string
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trtllm_dyndraft.bench.data.messages import (
    SYSTEM_ROLES,
    Message,
    parse_content,
    parse_history,
    parse_message,
    reject_unsupported_fields,
)
from trtllm_dyndraft.bench.data.rows import Row, is_empty, normalize_field_name, read_rows
from trtllm_dyndraft.bench.data.samples import Chat, is_valid_unicode
from trtllm_dyndraft.config.base import format_validation_error
from trtllm_dyndraft.config.response_format import ResponseFormat

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_TOKEN_ID_FIELDS = ("input_ids", "logits", "prompt_token_ids")
_TEXT_FIELDS = ("prompt", "question", "turns", "instruction")
PROMPT_FIELDS = (*CONVERSATION_FIELDS, *_TOKEN_ID_FIELDS, *_TEXT_FIELDS)
"""In order of precedence. As in trtllm-bench, token ids take precedence over `prompt`."""

_SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_HISTORY_FIELDS = ("history", "chat_history")
_CONTEXT_FIELDS = (
    *("input", "context", "contexts", "passage", "passages", "article", "document"),
    *("query", "choices", "options"),
)
_OUTPUT_LEN_FIELDS = ("output_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens")
_MIN_DUPLICATE_CHARS = 20
_JSON_CELL_FIELDS = {*CONVERSATION_FIELDS, *_TOKEN_ID_FIELDS, *_HISTORY_FIELDS, "turns"}


def read_chats(path: Path) -> list[Chat]:
    """Read and validate every row of a file as text. This needs no model or tokenizer."""
    chats = []
    for row in read_rows(path, PROMPT_FIELDS):
        if _get_filled_fields(row, _TEXT_FIELDS):
            row.update(dict.fromkeys(row.keys() & _TOKEN_ID_FIELDS))
        prompt = parse_row_prompt(row, None)
        if isinstance(prompt, list):
            raise row.make_error("this command needs text, not token ids")
        chats.append(prompt)
    if not chats:
        raise ValueError(f"{path} contains no prompts")
    return chats


def get_prompt_fields(template: str | None) -> list[str]:
    """Return the fields that `template` references, or PROMPT_FIELDS if it is None."""
    if template is None:
        return list(PROMPT_FIELDS)
    hint = "name a row's fields as in {prompt}, and double any other brace"
    try:
        names = [name for _, name, _, _ in string.Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise ValueError(f"--prompt-template: {error}; {hint}") from None
    if not names or not all(names):
        raise ValueError(f"--prompt-template: {hint}")
    return [normalize_field_name(re.split(r"[.\[]", name)[0]) for name in names]


def parse_row_prompt(row: Row, template: str | None) -> Chat | list[int]:
    """Fill `template` from the row, or else combine the row's prompt fields."""
    prompt = (
        _parse_prompt(_unwrap_request(row)) if template is None else _fill_template(row, template)
    )
    if isinstance(prompt, Chat) and not is_valid_unicode(prompt.text):
        raise row.make_error("the prompt has an unpaired surrogate escape (\\ud800 to \\udfff)")
    return prompt


def parse_output_len(row: Row) -> int | None:
    """Return the row's own limit on output tokens, if it has one."""
    row = _unwrap_request(row)
    names = _get_filled_fields(row, _OUTPUT_LEN_FIELDS)
    return row.parse_count(names[0]) if names else None


def parse_response_format(row: Row) -> dict[str, Any] | None:
    """Return the row's `response_format`, or one made from its `json_schema`."""
    row = _unwrap_request(row)
    if not (names := _get_filled_fields(row, ("response_format", "json_schema"))):
        return None
    name, value = names[0], row[names[0]]
    try:
        value = json.loads(value) if isinstance(value, str) else value
        return validate_response_format(wrap_json_schema(value) if name == "json_schema" else value)
    except (ValueError, RecursionError) as error:
        raise row.make_error(f"{name} is invalid: {error}") from None


def wrap_json_schema(schema: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


def validate_response_format(value: Any) -> dict[str, Any]:
    try:
        ResponseFormat.model_validate(value)
    except ValidationError as error:
        raise ValueError(format_validation_error(error)) from None
    return value


def split_turns(row: Row, chat: Chat) -> tuple[Chat, list[str]]:
    """Return `chat` up to its first user message, and the text of the row's later ones."""
    first, *others = [i for i, message in enumerate(chat.messages) if message["role"] == "user"]
    texts = [chat.messages[index]["content"] for index in others]
    if "turns" in row and _is_list_of(str, turns := _decode_field(row, "turns")):
        texts += turns[1:]
    if not is_valid_unicode("".join(texts)):
        raise row.make_error("turns has an unpaired surrogate escape (\\ud800 to \\udfff)")
    return Chat(chat.messages[: first + 1]), texts


def parse_first_exchange(row: Row) -> tuple[Chat, str] | None:
    """Return the first user message, with its system prompt, and the reply's text.

    Returns None if there is no such pair, as in many of ShareGPT's split conversations.
    """
    name = next((name for name in CONVERSATION_FIELDS if name in row), "conversations")
    if not isinstance(entries := _decode_field(row, name), list):
        raise row.make_error(f"{name} must be a list of messages, got {reprlib.repr(entries)}")
    reject_unsupported_fields(row, row)
    messages: list[Message] = []
    for entry in entries:
        message = parse_message(row, name, entry)
        message["content"] = message["content"].strip()
        if messages and messages[-1]["role"] == "user":
            return _build_chat(row, name, messages), message["content"]
        if message["role"] in (*SYSTEM_ROLES, "user"):
            messages.append(message)
    return None


def _unwrap_request(row: Row) -> Row:
    """Return the request body of a row of an OpenAI batch file, and any other row unchanged."""
    if not isinstance(row.get("body"), dict) or _get_filled_fields(row, PROMPT_FIELDS):
        return row
    body = Row(row.location, row["body"])
    if "input" in body and not _get_filled_fields(body, PROMPT_FIELDS):  # The Responses API.
        body["prompt"] = body.pop("input")
    return body


def _fill_template(row: Row, template: str) -> Chat:
    """Use `template` as the user message, after any system field that it does not reference."""
    fields = Row(row.location, {name: "" if row[name] is None else row[name] for name in row})
    try:
        text = template.replace(r"\n", "\n").format_map(fields)
    except (LookupError, AttributeError, TypeError, RecursionError) as error:
        raise row.make_error(f"--prompt-template cannot be applied to this row: {error}") from None
    if not text.strip():
        raise row.make_error("--prompt-template gives an empty prompt for this row")
    for name in get_prompt_fields(template):
        fields.pop(name, None)
    return Chat(_parse_system_messages(fields) + Chat.from_user_text(text).messages)


def _parse_prompt(row: Row) -> Chat | list[int]:
    if not (names := _get_filled_fields(row, PROMPT_FIELDS)):
        raise row.make_error(
            f"no prompt: set one of {', '.join(PROMPT_FIELDS)}, "
            f"or build it from this row's fields ({', '.join(row)}) with --prompt-template"
        )
    reject_unsupported_fields(row, row)
    name, value = names[0], _decode_field(row, names[0])
    if name in _TOKEN_ID_FIELDS or _is_list_of(int, value):
        return _validate_token_ids(row, name, value)

    messages = _parse_messages(row, name)
    text = Chat(messages).text.strip()
    # Data sets often repeat the prompt in a second field, with or without surrounding text.
    for other_name in names[1:]:
        if other_name in _TOKEN_ID_FIELDS or not isinstance(row[other_name], str | list):
            continue
        other_text = Chat(_parse_messages(row, other_name)).text.strip()
        if other_text not in text and not (isinstance(value, list) and text in other_text):
            raise row.make_error(
                f"{name} and {other_name} contain different text: "
                "remove one, or select or combine them with --prompt-template"
            )
    return _build_chat(row, name, _remove_final_reply(row, name, messages))


def _validate_token_ids(row: Row, name: str, value: Any) -> list[int]:
    if not _is_list_of(int, value) or min(value) < 0:
        raise row.make_error(f"{name} must be a list of token ids >= 0, got {reprlib.repr(value)}")
    if others := _get_filled_fields(row, (*_SYSTEM_FIELDS, *_HISTORY_FIELDS, *_CONTEXT_FIELDS)):
        raise row.make_error(f"{others[0]} cannot be added to the token ids in {name}: remove one")
    return value


def _parse_messages(row: Row, name: str) -> list[Message]:
    value = _decode_field(row, name)
    if _is_list_of(str, value):
        # Each later entry of `turns` follows a reply from the model, so it is another request.
        if len(value) > 1 and name != "turns":
            raise row.make_error(
                f"{name} is a list of {len(value)} strings: "
                "write one row per prompt, or a conversation as {role, content} messages"
            )
        value = value[0]
    if isinstance(value, str) and value.strip():
        return Chat.from_user_text(value).messages
    if isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        return [parse_message(row, name, entry) for entry in value]
    raise row.make_error(
        f"{name} must contain text, messages or token ids, got {reprlib.repr(value)}"
    )


def _remove_final_reply(row: Row, name: str, messages: list[Message]) -> list[Message]:
    """Remove the reply to the last user message, which the model is to generate."""
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not user_indices:
        raise row.make_error(f"{name} has no message with the role 'user'")
    start = user_indices[-1]
    last_turn = takewhile(lambda message: message["role"] != "assistant", messages[start:])
    return [*messages[:start], *last_turn]


def _build_chat(row: Row, name: str, messages: list[Message]) -> Chat:
    """Add the row's system, history and context fields to `messages`, parsed from `row[name]`."""
    text = Chat(messages).text
    last_user_message = next(m for m in reversed(messages) if m["role"] == "user")
    for context_name in _get_filled_fields(row, _CONTEXT_FIELDS):
        value = row[context_name]
        is_number = isinstance(value, int | float)
        context = str(value) if is_number else parse_content(row, context_name, value)
        # The prompt may have been rendered from this field. A short value can match by accident.
        is_included = context in (
            text if len(context) >= _MIN_DUPLICATE_CHARS else text.split("\n")
        )
        if name == "instruction" or not is_included:
            last_user_message["content"] += f"\n\n{context}"
    own_system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    system = [message for message in _parse_system_messages(row) if message not in own_system]
    history = [
        message
        for history_name in _get_filled_fields(row, _HISTORY_FIELDS)
        for message in parse_history(row, history_name, _decode_field(row, history_name))
    ]
    return Chat(system + own_system + history + messages[len(own_system) :])


def _parse_system_messages(row: Row) -> list[Message]:
    texts = [parse_content(row, n, row[n]) for n in _get_filled_fields(row, _SYSTEM_FIELDS)]
    return [{"role": "system", "content": "\n\n".join(dict.fromkeys(texts))}] if texts else []


def _get_filled_fields(row: Row, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in row and not is_empty(row[name])]


def _decode_field(row: Row, name: str) -> Any:
    """Return `row[name]`, decoding a list that a table stores as JSON in one cell."""
    value = row[name]
    if name in _JSON_CELL_FIELDS and isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise row.make_error(f"{name} is not a valid JSON list ({error})") from None
    return value


def _is_list_of(item_type: type, value: Any) -> bool:
    return isinstance(value, list) and {type(item) for item in value} == {item_type}
