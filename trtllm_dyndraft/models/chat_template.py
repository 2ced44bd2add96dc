"""Applies a chat template without control-token injection, and without dropping any input."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from trtllm_dyndraft.config.sampling import RequestError
from trtllm_dyndraft.models.control_tokens import ControlTokens, generate_marker

type Message = Mapping[str, Any]

_STANDARD_ROLES = ("system", "user", "assistant")
_DOCUMENT_METADATA_KEYS = frozenset({"doc_id", "id", "source", "title", "url"})
"""A template may omit these, provided that it renders the rest of the document."""
_REASONING_TAG = re.compile(r"(</?(?:\w+:)?think(?:ing)?>|\[/?THINK\])")
"""The model writes these in its own turns, and templates parse them there."""
_ROLE_STATEMENT = re.compile(r"\{%(?:(?!%\}).)*?role.*?%\}", re.DOTALL)
_WORD_LITERAL = re.compile(r"""(?<![\w\]]\[)(?<!get\()['"]([\w-]+)['"]""")
"""A quoted word that is not a subscript."""


def encode_chat(
    tokenizer: Any,
    messages: Sequence[Message],
    chat_template: str | None = None,
    **template_kwargs: Any,
) -> list[int]:
    """Return the prompt's token ids. See `ChatEncoder.encode_messages`."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # TensorRT-LLM wraps transformers' one.
    encoder = _get_encoder(tokenizer, tokenizer.get_chat_template(chat_template))
    return encoder.encode_messages(messages, **template_kwargs)


@functools.lru_cache(maxsize=4)
def _get_encoder(tokenizer: Any, chat_template: str) -> ChatEncoder:
    return ChatEncoder(tokenizer, chat_template)


class ChatEncoder:
    """One tokenizer with one template. `encode_text` replaces the tokenizer's `encode`."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        encode_text: Callable[[str], list[int]] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template: str = tokenizer.get_chat_template(chat_template)
        self._encode_text = encode_text or functools.partial(
            tokenizer.encode, add_special_tokens=False
        )
        role_statements = " ".join(_ROLE_STATEMENT.findall(self._template))
        self._roles = {*_STANDARD_ROLES, *_WORD_LITERAL.findall(role_statements)}
        self._keywords = {"role", "content", *re.findall(r"""['".](\w+)""", self._template)}
        self._control_tokens = ControlTokens(tokenizer, self._template + self._render_samples())

    def encode_messages(self, messages: Sequence[Message], **template_kwargs: Any) -> list[int]:
        """Return the prompt's token ids. `template_kwargs` are those of `apply_chat_template`.

        The generation prompt is added by default. Control tokens in any input are encoded as text,
        except for reasoning tags in assistant messages. Raises `RequestError` if the template
        rejects the conversation, does not know a role, or would drop a message or other input.
        """
        is_continued = template_kwargs.get("continue_final_message", False)
        template_kwargs.setdefault("add_generation_prompt", not is_continued)
        messages = [self._resolve_role(message, index) for index, message in enumerate(messages)]
        token_ids = self._encode_text(self._render_prompt(messages, template_kwargs))
        self._check_nothing_dropped(messages, template_kwargs)
        marked_prompt = self._render_prompt(
            [self._mark_message(message) for message in messages],
            {name: self._mark_value(value, True) for name, value in template_kwargs.items()},
        )
        if self._control_tokens.has_injected_tokens(token_ids, marked_prompt):
            return self._control_tokens.encode_marked_prompt(marked_prompt)
        return token_ids

    def _render_prompt(self, messages: Sequence[Message], template_kwargs: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **template_kwargs
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            # An error may quote the input, and the marker must stay secret.
            reason = re.sub(r"9[0-8]{15}", "", str(error))
            raise RequestError(
                f"the chat template rejected the messages: {reason}", "messages"
            ) from None

    def _render_samples(self) -> str:
        """Return output that shows the delimiters which the template builds from role names."""
        text = ""
        for role in self._roles:
            for roles in ([role, "user"], ["user", role]):
                with contextlib.suppress(RequestError):
                    messages = [{"role": name, "content": "text"} for name in roles]
                    text += self._render_prompt(messages, {"add_generation_prompt": True})
        return text

    def _resolve_role(self, message: Message, index: int) -> Message:
        role = message["role"]
        if role in self._roles:
            return message
        if role == "developer":
            return {**message, "role": "system"}
        param = f"messages[{index}].role"
        raise RequestError(
            f"{param}: the chat template has no role {role!r:.50}; "
            "use 'system', 'developer', 'user' or 'assistant'",
            param,
        )

    def _check_nothing_dropped(
        self, messages: Sequence[Message], template_kwargs: dict[str, Any]
    ) -> None:
        """Render with a numbered tag after each text, and require every tag in the output."""
        marker = generate_marker()
        sources: list[tuple[str, str]] = []

        def append_tag(text: Any, param: str, description: str) -> Any:
            if not isinstance(text, str) or not text.strip():
                return text
            sources.append((param, description))
            return f"{text}{marker}{len(sources):07d}"

        def tag_function(entry: Any, param: str, description: str) -> Any:
            match entry:
                case {"function": {"name": name} as function}:
                    name = append_tag(name, param, description)
                    return {**entry, "function": {**function, "name": name}}
            return entry

        tagged_messages = []
        for index, message in enumerate(messages):
            description = f"messages[{index}] with role {message['role']!r}"
            param = f"messages[{index}]"
            if calls := message.get("tool_calls"):  # A template may omit the text beside calls.
                calls = [tag_function(call, param, f"{param}.tool_calls") for call in calls]
                tagged_messages.append({**message, "tool_calls": calls})
            else:
                content = append_tag(message.get("content"), param, description)
                tagged_messages.append({**message, "content": content})
        if tools := template_kwargs.get("tools"):
            tools = [tag_function(tool, "tools", f"tools[{i}]") for i, tool in enumerate(tools)]
            template_kwargs = template_kwargs | {"tools": tools}
        tagged_documents = [dict(document) for document in template_kwargs.get("documents") or ()]
        for index, document in enumerate(tagged_documents):
            body_keys = [key for key in document if key not in _DOCUMENT_METADATA_KEYS]
            for key in body_keys or list(document):
                description = f"documents[{index}][{key!r:.50}]"
                document[key] = append_tag(document[key], "documents", description)
        if tagged_documents:
            template_kwargs = template_kwargs | {"documents": tagged_documents}

        prompt = self._render_prompt(tagged_messages, template_kwargs)
        rendered_tags = set(map(int, re.findall(rf"{marker}(\d{{7}})", prompt)))
        for tag, (param, description) in enumerate(sources, start=1):
            if tag not in rendered_tags:
                raise RequestError(f"the chat template does not render {description}", param)

    def _mark_message(self, message: Message) -> Message:
        marked_message = self._mark_value(message) | {"role": message["role"]}
        if message["role"] == "assistant" and isinstance(content := message.get("content"), str):
            parts = _REASONING_TAG.split(content)
            parts[::2] = map(self._control_tokens.mark_text, parts[::2])
            marked_message["content"] = "".join(parts)
        return marked_message

    def _mark_value(self, value: Any, allow_keyword: bool = False) -> Any:
        """With `allow_keyword`, a word of the template, such as an option's value, is unchanged."""
        if isinstance(value, str):
            return self._control_tokens.mark_text(value, allow_keyword and value in self._keywords)
        if isinstance(value, Mapping):
            return {
                self._mark_value(key, True): self._mark_value(item, key == "type")
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._mark_value(item, allow_keyword) for item in value]
        return value
