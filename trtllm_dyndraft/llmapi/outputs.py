"""A request's outputs, with blocking, async and streaming access."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trtllm_dyndraft.config.base import get_upstream_attribute
from trtllm_dyndraft.config.sampling import RequestError, SamplingParams
from trtllm_dyndraft.config.upstream_fields import (
    COMPLETION_OUTPUT_ATTRIBUTES,
    REQUEST_OUTPUT_ATTRIBUTES,
)

if TYPE_CHECKING:
    from trtllm_dyndraft.engine.request import FinishReason, Logprob, Request


def _noop() -> None:
    pass


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` completions. While streaming, the `_diff` fields hold the increment.

    A step costs O(new tokens): `text`, and a snapshot's `token_ids` and `logprobs`, stay unset,
    and `__getattr__` builds them from append-only lists on first read.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    cumulative_logprob: float | None = None
    """The sum of the emitted tokens' logprobs, if the request set `logprobs`."""
    prompt_logprobs: list[dict[int, Logprob]] = field(default_factory=list, repr=False)
    """Entry i scores token i + 1 of the prompt. The last entry scores the first output token."""
    text_diff: str = field(default="", repr=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False)
    logprobs_diff: list[dict[int, Logprob]] = field(default_factory=list, repr=False)
    num_steps: int = field(default=0, repr=False)
    _text_chunks: list[str] = field(default_factory=list, repr=False, compare=False)
    _diff_offsets: tuple[int, int] = field(default=(0, 0), repr=False, compare=False)
    """The numbers of text chunks and tokens at the last diff; in a snapshot, its totals."""
    _source: CompletionOutput | None = field(default=None, repr=False, compare=False)
    """The live output that a snapshot is a prefix of."""

    @property
    def length(self) -> int:
        return self._diff_offsets[1] if self._source else len(self.token_ids)

    @property
    def avg_decoded_tokens_per_iter(self) -> float:
        return self.length / max(self.num_steps, 1)

    def take_diff(self) -> tuple[str, list[int], list[dict[int, Logprob]]]:
        """Return the text, tokens and logprobs that are new since the last call."""
        chunk_start, start = self._diff_offsets
        self._diff_offsets = len(self._text_chunks), self.length
        text = "".join(self._text_chunks[chunk_start:])
        return text, self.token_ids[start:], self.logprobs[start:]

    def _append_step(self, request: Request) -> None:
        logprobs = request.logprobs[self.length :]
        token_ids = request.token_ids[request.prompt_len + self.length :]
        self.logprobs += logprobs
        self.token_ids += token_ids
        if logprobs:
            values = (row[token].logprob for row, token in zip(logprobs, token_ids, strict=True))
            self.cumulative_logprob = sum(values, self.cumulative_logprob or 0.0)
        if request.detokenizer and (text := request.detokenizer.take_text()):
            self._text_chunks.append(text)
            if len(self._text_chunks) == 1:
                del self.text
        if request.num_steps and not self.num_steps and not request.error:
            self.prompt_logprobs = request.prompt_logprobs
        self.num_steps = request.num_steps
        if request.finish_reason:
            self.text = "".join(self._text_chunks)
            self.finish_reason, self.stop_reason = request.finish_reason, request.stop_reason

    def _create_snapshot(self) -> CompletionOutput:
        text_diff, token_ids_diff, logprobs_diff = self.take_diff()
        snapshot = CompletionOutput(
            self.index,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            cumulative_logprob=self.cumulative_logprob,
            prompt_logprobs=self.prompt_logprobs,
            text_diff=text_diff,
            token_ids_diff=token_ids_diff,
            logprobs_diff=logprobs_diff,
            num_steps=self.num_steps,
            _diff_offsets=self._diff_offsets,
            _source=self,
        )
        del snapshot.text, snapshot.token_ids, snapshot.logprobs
        return snapshot

    def _resolve_attribute(self, name: str) -> Any:
        if name not in ("text", "token_ids", "logprobs"):
            return get_upstream_attribute(COMPLETION_OUTPUT_ATTRIBUTES, "CompletionOutput", name)
        if self._source is None:  # Not cached, because the engine thread is still appending.
            return "".join(self._text_chunks)
        num_chunks, num_tokens = self._diff_offsets
        if name == "text":
            value = "".join(self._source._text_chunks[:num_chunks])
        else:
            value = getattr(self._source, name)[:num_tokens]
        setattr(self, name, value)
        return value

    if not TYPE_CHECKING:  # Type checkers would accept misspelt attributes.
        __getattr__ = _resolve_attribute


class RequestOutput:
    """A request's result, which the engine thread updates after each step.

    Iterating it, with `for` or `async for`, yields an immutable snapshot after each update; updates
    are merged for a slow reader. Without `streaming`, it yields once, when the request finishes.
    As in TensorRT-LLM, cancelling a task that waits for it leaves the request running: see `abort`.
    """

    def __init__(
        self,
        request_id: int,
        prompt: str | None,
        prompt_token_ids: list[int],
        params: SamplingParams,
    ) -> None:
        self.request_id, self.prompt, self.prompt_token_ids = request_id, prompt, prompt_token_ids
        self.sampling_params = params
        self.outputs = [CompletionOutput(index) for index in range(params.n)]
        self.finished = False
        self.error: str | None = None
        self.cached_tokens = 0
        """The number of prompt tokens that the first sample found in the prefix cache."""
        self.streaming = False
        self.abort_callback: Callable[[], None] = _noop
        """Set by the backend: cancels the request's sequences in the engine."""
        self._is_aborted = False
        self._has_output = False
        self._lock = threading.RLock()
        self._callbacks: list[Callable[[], object]] = []

    def __repr__(self) -> str:
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"outputs={self.outputs}, finished={self.finished}, error={self.error!r})"
        )

    def __getstate__(self) -> dict[str, object]:
        """Return the results without the references to the engine, for copy and pickle."""
        excluded = ("abort_callback", "_lock", "_callbacks")
        return {name: value for name, value in vars(self).items() if name not in excluded}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, abort_callback=_noop, _lock=threading.RLock(), _callbacks=[])

    @property
    def avg_decoded_tokens_per_iter(self) -> float:
        num_steps = sum(output.num_steps for output in self.outputs)
        return sum(output.length for output in self.outputs) / max(num_steps, 1)

    @property
    def id(self) -> int:
        return self.request_id

    @property
    def decoding_iter(self) -> int:
        return max(output.num_steps for output in self.outputs)

    if not TYPE_CHECKING:  # Type checkers would accept misspelt attributes.

        def __getattr__(self, name: str) -> Any:
            return get_upstream_attribute(REQUEST_OUTPUT_ATTRIBUTES, "RequestOutput", name)

    def abort(self) -> None:
        """Cancel the request. It keeps the tokens generated so far."""
        self._is_aborted |= not self.finished
        self.abort_callback()

    def aborted(self) -> bool:
        return self._is_aborted

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the request finishes or fails. Return False on timeout."""
        event = threading.Event()
        with self._subscribe_to_updates(event.set, on_every_update=False):
            return event.wait(timeout)

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Block until the request finishes. Raise `RequestError` if it failed."""
        if not self.wait(timeout):
            raise TimeoutError(f"request {self.request_id} did not finish in {timeout} s")
        return self._raise_on_error()

    async def aresult(self) -> RequestOutput:
        event = asyncio.Event()
        with self._subscribe_to_updates(_create_threadsafe_setter(event), on_every_update=False):
            await event.wait()
        return self._raise_on_error()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[RequestOutput]:
        event = threading.Event()
        with self._subscribe_to_updates(event.set, self.streaming):
            while True:
                event.wait()
                yield (snapshot := self._create_snapshot(event.clear))
                if snapshot.finished:
                    return

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        event = asyncio.Event()
        with self._subscribe_to_updates(_create_threadsafe_setter(event), self.streaming):
            while True:
                await event.wait()
                yield (snapshot := self._create_snapshot(event.clear))
                if snapshot.finished:
                    return

    def update(self, request: Request) -> None:
        """Copy the new tokens of one of the `n` sequences. Runs on the engine thread."""
        output = self.outputs[request.sample_index]
        with self._lock:
            output._append_step(request)
            if not request.sample_index:
                self.cached_tokens = request.cached_tokens or 0
            self._has_output = True
            if request.finish_reason:
                self.error = self.error or request.error
                self.finished = all(output.finish_reason for output in reversed(self.outputs))
            if self.finished:
                self.abort_callback = _noop  # It references the backend.
            for callback in self._callbacks:
                callback()

    def set_error(self, message: str) -> None:
        """Finish a request that never reached the engine."""
        for output in self.outputs:
            output.finish_reason = "error"
        self.error, self.finished = message, True

    def _raise_on_error(self) -> RequestOutput:
        if self.error:
            raise RequestError(self.error)
        return self

    def _create_snapshot(self, clear_event: Callable[[], None]) -> RequestOutput:
        with self._lock:
            clear_event()
            snapshot = copy.copy(self._raise_on_error())
            snapshot.outputs = [output._create_snapshot() for output in self.outputs]
            snapshot.abort_callback = self.abort
        return snapshot

    @contextlib.contextmanager
    def _subscribe_to_updates(
        self, notify: Callable[[], object], on_every_update: bool
    ) -> Iterator[None]:
        """Call `notify` on updates during the block, and immediately if output is ready."""

        def notify_if_ready() -> None:
            if self.finished or (on_every_update and self._has_output):
                notify()

        with self._lock:
            self._callbacks.append(notify_if_ready)
            notify_if_ready()
        try:
            yield
        finally:
            with self._lock:
                self._callbacks = [
                    other for other in self._callbacks if other is not notify_if_ready
                ]


def _create_threadsafe_setter(event: asyncio.Event) -> Callable[[], None]:
    """Return a function that sets an event of the running loop from any thread."""
    loop = asyncio.get_running_loop()

    def set_event() -> None:
        with contextlib.suppress(RuntimeError):  # The reader's loop has closed.
            loop.call_soon_threadsafe(event.set)

    return set_event
