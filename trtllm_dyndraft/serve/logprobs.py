"""Formats logprobs in the two layouts of OpenAI's API."""

from __future__ import annotations

import functools
import re
from typing import Any

from trtllm_dyndraft.serve.messages import Logprobs

MIN_LOGPROB = -9999.0
"""OpenAI's substitute for minus infinity, which JSON lacks."""

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class TokenDecoder:
    """Maps a token id to its text and its bytes, with a cache."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._cache: dict[int, tuple[str, bytes]] = {}

    def __getitem__(self, token: int) -> tuple[str, bytes]:
        if token not in self._cache:
            self._cache[token] = self._decode_token(token)
        return self._cache[token]

    def decode_tokens(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids`, special tokens included."""
        return b"".join(self[token][1] for token in token_ids).decode(errors="replace")

    def _decode_token(self, token: int) -> tuple[str, bytes]:
        backend = None if self._tokenizer is None else self._tokenizer.backend_tokenizer
        if backend is None or (piece := backend.id_to_token(token)) is None:
            return f"token_id:{token}", b""
        # SentencePiece strips a leading space, so the token is decoded after a dummy prefix.
        text = backend.decoder.decode(["a", piece])[1:] if backend.decoder else piece
        if "\ufffd" not in text or "\ufffd" in piece:
            return text, text.encode()
        # The token holds part of a character.
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            raw = bytes.fromhex(fallback[1])
        else:
            raw = bytes(_get_byte_level_alphabet()[char] for char in piece)
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


@functools.cache
def _get_byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {char: byte for byte, char in bytes_to_unicode().items()}


def format_completion_logprobs(
    decoder: TokenDecoder, token_ids: list[int], logprobs: list[Logprobs], text_offset: int
) -> tuple[dict[str, Any], int]:
    """Return the layout of /v1/completions, and the offset of the token that comes next."""
    offsets = []
    for token in token_ids:
        offsets.append(text_offset)
        text_offset += sum(byte & 0xC0 != 0x80 for byte in decoder[token][1])  # UTF-8 lead bytes
    rows = [_sort_logprobs(row) for row in logprobs]
    layout = {
        "tokens": [decoder[token][0] for token in token_ids],
        "token_logprobs": [row[token] for token, row in zip(token_ids, rows, strict=True)],
        "top_logprobs": [
            {decoder[token][0]: value for token, value in row.items()} for row in rows
        ],
        "text_offset": offsets,
    }
    return layout, text_offset


def format_prompt_logprobs(
    decoder: TokenDecoder, token_ids: list[int], logprobs: list[Logprobs], text_len: int
) -> dict[str, Any]:
    """Return the layout of /v1/completions for a prompt. `logprobs` starts at its second token."""
    layout, end = format_completion_logprobs(decoder, token_ids[1:], logprobs, 0)
    # Aligned at the end, because the prompt's text lacks an added BOS token or leading space.
    offsets = [max(0, offset + text_len - end) for offset in layout["text_offset"]]
    return {
        "tokens": [decoder[token_ids[0]][0], *layout["tokens"]],
        "token_logprobs": [None, *layout["token_logprobs"]],
        "top_logprobs": [None, *layout["top_logprobs"]],
        "text_offset": [0, *offsets],
    }


def format_chat_logprobs(
    decoder: TokenDecoder, token_ids: list[int], logprobs: list[Logprobs], num_top: int
) -> dict[str, Any]:
    """Return the layout of /v1/chat/completions."""

    def format_entry(token: int, row: Logprobs) -> dict[str, Any]:
        text, raw = decoder[token]
        return {"token": text, "logprob": row[token], "bytes": list(raw)}

    content = [
        format_entry(token, row)
        | {"top_logprobs": [format_entry(top, row) for top in list(row)[:num_top]]}
        for token, row in zip(token_ids, map(_sort_logprobs, logprobs), strict=True)
    ]
    return {"content": content}


def _sort_logprobs(row: Logprobs) -> Logprobs:
    return {token: max(MIN_LOGPROB, row[token]) for token in sorted(row, key=lambda t: -row[t])}
