"""Buffers one request's output between the engine and the HTTP response."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.messages import ChoiceDiff, Logprobs

MAX_TOKENS_PER_WRITE = 1024
"""A stream's backlog is serialised in batches of about this size, so the event loop stays free."""


@dataclass(slots=True)
class ChoiceDelta:
    """The unsent output of one choice: its diffs, merged."""

    index: int
    texts: list[str]
    token_ids: list[int]
    logprobs: list[Logprobs]
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    avg_decoded_tokens_per_iter: float = 0.0


@dataclass(slots=True)
class OutputCollector:
    """The state of one request in progress.

    Diffs merge into one delta per choice. A slow client therefore gets fewer, longer chunks, and
    costs no more memory than a response that is not streamed.
    """

    request_id: int
    num_choices: int
    is_streamed: bool
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0
    num_cached_tokens: int = 0
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    """By the index of the prompt."""
    arrival_s: float = field(default_factory=time.perf_counter)
    first_token_s: float | None = None
    finish_reasons: list[str] = field(default_factory=list)
    error: ApiError | None = None
    _deltas: dict[int, ChoiceDelta] = field(default_factory=dict)
    _is_ready: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_finished(self) -> bool:
        return len(self.finish_reasons) == self.num_choices

    @property
    def is_drained(self) -> bool:
        """Whether the request is finished and all its output has been taken."""
        return self.is_finished and not self._deltas

    def add_diff(self, diff: ChoiceDiff) -> None:
        self.num_output_tokens += len(diff.token_ids)
        if (delta := self._deltas.get(diff.index)) is None:
            delta = ChoiceDelta(diff.index, [diff.text], diff.token_ids, diff.logprobs)
            self._deltas[diff.index] = delta
        else:
            delta.texts.append(diff.text)
            delta.token_ids += diff.token_ids
            delta.logprobs += diff.logprobs
        delta.avg_decoded_tokens_per_iter = diff.avg_decoded_tokens_per_iter
        if diff.finish_reason:
            delta.finish_reason, delta.stop_reason = diff.finish_reason, diff.stop_reason
            self.finish_reasons.append(diff.finish_reason)
        if self.is_streamed or self.is_finished:
            self._is_ready.set()

    def set_error(self, error: ApiError) -> None:
        """Fail the request, unless it has already finished or failed."""
        if not (self.error or self.is_finished):
            self.error = error
            self._is_ready.set()

    async def take_deltas(self) -> list[ChoiceDelta]:
        """Wait for new output (all of it, unless streamed), or raise the request's error."""
        await self._is_ready.wait()
        if self.error:
            raise self.error
        deltas: list[ChoiceDelta] = []
        num_tokens = 0
        for index in list(self._deltas):
            if self.is_streamed and num_tokens >= MAX_TOKENS_PER_WRITE:
                await asyncio.sleep(0)  # `_is_ready` stays set, so the next call would not yield.
                return deltas
            deltas.append(self._deltas.pop(index))
            num_tokens += len(deltas[-1].token_ids)
        self._is_ready.clear()
        return deltas
