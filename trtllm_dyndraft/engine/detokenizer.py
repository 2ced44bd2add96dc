"""Incremental detokenization of one request, with stop strings."""

from __future__ import annotations

from collections.abc import Container

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.engine.stop_strings import StopStringFilter

_CONTEXT_TOKENS = 4  # enough for one UTF-8 character, and to tell if a word has a space before it
_MAX_PENDING_TOKENS = 16  # `DecodeStream` decodes all of its pending tokens again at every step
_REPLACEMENT_CHARACTER = "\ufffd"


def find_skipped_ids(
    tokenizer: Tokenizer, vocab_size: int, skip_special_tokens: bool
) -> frozenset[int]:
    """Return the ids that decoding omits: those without a token, and optionally special ones."""
    ids = [index for index in range(vocab_size) if tokenizer.id_to_token(index) is None]
    if skip_special_tokens:
        ids += [i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special]
    return frozenset(ids)


class Detokenizer:
    """Releases only final text: no partial character, and no prefix of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt: list[int],
        skipped_ids: Container[int],
    ) -> None:
        self._tokenizer, self._skip_special = tokenizer, params.skip_special_tokens
        self._skipped_ids = skipped_ids
        stops, include_stop = params.stop_strings, params.include_stop_str_in_output
        self._stop_filter = StopStringFilter(stops, include_stop) if stops else None
        self._new_pieces: list[str] = []
        self._pending_ids: list[int] = []  # in the stream, which has returned no text for them
        self._num_flushed_chars = 0  # of their text, already emitted by `_flush_pending`
        context = prompt[-_CONTEXT_TOKENS:]
        if self._decode_ids(context).endswith(_REPLACEMENT_CHARACTER):
            context = []
        self._stream = DecodeStream(context, self._skip_special)

    def decode_token(self, token: int, may_stop: bool) -> str | None:
        """Decode one more token. Return the stop string that it completes, if any."""
        if token in self._skipped_ids:
            return None
        self._pending_ids.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # Invalid UTF-8 can change earlier text, which the stream rejects.
            self._stream = DecodeStream([], self._skip_special)
            piece = self._decode_ids(self._pending_ids)
        if piece is not None:
            piece = piece[self._num_flushed_chars :]
            self._pending_ids.clear()
            self._num_flushed_chars = 0
        elif len(self._pending_ids) >= _MAX_PENDING_TOKENS:
            piece = self._flush_pending()
        return self._emit_text(piece, may_stop) if piece else None

    def flush_text(self, may_stop: bool) -> str | None:
        """Release all buffered text. Return the stop string that it contains, if any."""
        text = self._decode_pending()
        stop = self._emit_text(text, may_stop) if text else None
        self._pending_ids.clear()
        if self._stop_filter:
            self._new_pieces.append(self._stop_filter.flush_text())
        return stop

    def take_text(self) -> str:
        """Return the text that is new since the last call."""
        text = "".join(self._new_pieces)
        self._new_pieces.clear()
        return text

    def _decode_ids(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, self._skip_special)

    def _decode_pending(self) -> str:
        return self._decode_ids(self._pending_ids)[self._num_flushed_chars :]

    def _flush_pending(self) -> str:
        """Return the pending text that is final, and restart the stream from the last tokens."""
        text, context = self._decode_pending(), self._pending_ids[-_CONTEXT_TOKENS:]
        context_text = self._decode_ids(context)
        self._stream = DecodeStream(context, self._skip_special)
        if not context_text.endswith(_REPLACEMENT_CHARACTER):
            self._pending_ids, self._num_flushed_chars = [], 0
            return text
        # The last character may be incomplete, so the stream will return all of the context's text.
        self._pending_ids, self._num_flushed_chars = context, len(context_text) - 1
        return text[:-1]

    def _emit_text(self, text: str, may_stop: bool) -> str | None:
        stop = None
        if self._stop_filter:
            text, stop = self._stop_filter.filter_text(text, may_stop)
        self._new_pieces.append(text)
        if stop:
            self._pending_ids.clear()
        return stop
