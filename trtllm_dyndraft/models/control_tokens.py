"""Separates a chat template's control tokens from those in its inputs, which are encoded as text.

A random marker is inserted into the inputs wherever they could contribute to a control token. The
control tokens that are intact after rendering the marked inputs are the template's own.
"""

from __future__ import annotations

import functools
import re
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

_CHUNK_CHARS = 1 << 15  # `str.translate` holds the GIL, which a server's event loop needs.


def generate_marker() -> str:
    """Return random digits, which case filters and JSON escaping leave unchanged.

    Only the first digit is 9, so a match cannot start in adjacent text.
    """
    return "9" + "".join(secrets.choice("012345678") for _ in range(15))


class ControlTokens:
    """The special tokens of a tokenizer, and the other added tokens in `template_text`."""

    def __init__(self, tokenizer: Any, template_text: str) -> None:
        self._tokenizer = tokenizer
        self._added_tokens: Mapping[int, AddedToken] = tokenizer.added_tokens_decoder
        self._ids = {
            token.content: token_id
            for token_id, token in self._added_tokens.items()
            if token.content.strip()
            and (token.special or _is_delimiter(token.content, template_text))
        }
        self._id_set = frozenset(self._ids.values())
        self._marker, self._alias_marker = generate_marker(), generate_marker()
        self._joined_contents = "\0".join(self._ids).casefold()
        first_chars = {content.lstrip()[0] for content in self._ids}
        last_chars = {content.rstrip()[-1] for content in self._ids}
        self._marked_chars = {
            ord(char): self._marker * (char in last_chars)
            + char
            + self._marker * (char in first_chars)
            for char in first_chars | last_chars
        }
        # A marker cannot split a token of one character, so it follows the token instead.
        alternatives = [
            re.escape(content) + (f"(?!{self._marker})" if len(content) == 1 else "")
            for content in sorted(self._ids, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(alternatives) or "(?!)")

    def mark_text(self, text: str, is_keyword: bool = False) -> str:
        """Insert markers so that no part of `text` can become part of a control token.

        `is_keyword` says that the template compares `text` with a literal or uses it as a key.
        """
        marked_text = "".join(
            text[start : start + _CHUNK_CHARS].translate(self._marked_chars)
            for start in range(0, len(text), _CHUNK_CHARS)
        )
        core = text.strip()
        # The template may supply both ends of a token, as in `'<|' + name + '|>'`.
        is_interior = marked_text == text and core.casefold() in self._joined_contents
        if core and is_interior and not is_keyword:
            return text.replace(core, core + self._marker)
        return marked_text

    def has_injected_tokens(self, token_ids: list[int], marked_prompt: str) -> bool:
        """Return whether `token_ids` has more control tokens than the template wrote."""
        actual = Counter(token_id for token_id in token_ids if token_id in self._id_set)
        expected = Counter(self._ids[content] for content in self._pattern.findall(marked_prompt))
        return not actual <= expected

    def encode_marked_prompt(self, marked_prompt: str) -> list[int]:
        """Encode the intact control tokens as tokens, and everything else as text."""
        backend, original_ids = self._aliased_backend
        prompt = self._pattern.sub(lambda match: self._get_alias(match[0]), marked_prompt)
        # One call for the whole prompt: SentencePiece encodes the start of a text differently.
        (encoding,) = backend.encode_batch_fast([prompt.replace(self._marker, "")])
        token_ids, unk_token_id = [], self._tokenizer.unk_token_id
        for token_id in encoding.ids:
            if token_id in original_ids:
                token_ids.append(original_ids[token_id])
            elif token_id in self._id_set and token_id != unk_token_id:
                # A Unigram model also matches the control tokens that are in its vocabulary.
                content = self._added_tokens[token_id].content
                token_ids += [part.id for char in content for part in backend.model.tokenize(char)]
            else:
                token_ids.append(token_id)
        return token_ids

    def _get_alias(self, content: str) -> str:
        return f"<{self._alias_marker}:{self._ids[content]}>"

    @functools.cached_property
    def _aliased_backend(self) -> tuple[Tokenizer, dict[Any, int]]:
        """A tokenizer with random aliases for the control tokens, and a map to the original ids."""
        original = getattr(self._tokenizer, "backend_tokenizer", None)
        if original is None:
            raise ValueError("control tokens in messages need a tokenizer with a tokenizer.json")
        backend = Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        tokens = dict(self._added_tokens)
        for content, token_id in self._ids.items():
            token = tokens[token_id]
            tokens[token_id] = AddedToken(
                self._get_alias(content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        backend.add_tokens(list(tokens.values()))
        return backend, {
            backend.token_to_id(token.content): token_id for token_id, token in tokens.items()
        }


def _is_delimiter(content: str, template_text: str) -> bool:
    """Added tokens that are words, whitespace or bare punctuation are ordinary vocabulary."""
    is_markup = re.search(r"\w", content) and re.search(r"[^\w\s]", content)
    return bool(is_markup) and content in template_text
