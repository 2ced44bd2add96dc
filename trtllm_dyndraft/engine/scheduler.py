"""Continuous batching: selects the requests and prompt chunks of each step. It uses no tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from trtllm_dyndraft.engine.kv_cache_manager import KVCacheManager
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.request import Request, RequestAllocation

type RunningRequest = tuple[Request, RequestAllocation]


class PrefillChunk(NamedTuple):
    """The tokens `request.token_ids[start:end]`."""

    request: Request
    slot: int
    start: int
    end: int


@dataclass(slots=True)
class ScheduledBatch:
    """One step's work. A request whose prefill ends in a step also decodes in that step."""

    decoding: list[RunningRequest]
    chunks: list[PrefillChunk]
    size: int  # the number of distinct requests
    num_prefill_tokens: int
    max_emitted_tokens: int = 0  # per request; set by `try_start_batch`
    prompt_logprob_indices: list[int] = field(default_factory=list)
    """The indices in `decoding` of the requests whose root completes their prompt logprobs."""


class SchedulerOutput(NamedTuple):
    """The changes that the model runner must apply before its next step."""

    new_requests: list[RunningRequest]
    page_table_updates: list[tuple[int, int, int]]  # slot, page index, page
    released_slots: list[int]
    new_pages: list[int]  # those of `page_table_updates` that are not prefix cache hits


class Scheduler:
    """First come, first served. When the KV cache is full, the newest request is preempted."""

    def __init__(
        self, limits: EngineLimits, kv_cache_manager: KVCacheManager, chunked_prefill: bool
    ) -> None:
        self.kv_cache_manager = kv_cache_manager
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue with O(1) removal
        self.running: dict[Request, RequestAllocation] = {}
        self.num_preemptions = 0
        self._max_num_tokens, self._chunked_prefill = limits.max_num_tokens, chunked_prefill
        # Like TensorRT-LLM, count each decoding request at the maximum draft length.
        self._tokens_per_decode = limits.max_draft_len + 1
        self._max_batch_size = limits.max_batch_size
        self._new_requests: dict[Request, RequestAllocation] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting)

    def add_requests(self, requests: Iterable[Request]) -> None:
        self.waiting.update(dict.fromkeys(requests))

    def abort_requests(self, requests: Iterable[Request]) -> None:
        """Remove `requests`, whether they are waiting, running or unknown."""
        for request in requests:
            self.waiting.pop(request, None)
            if request in self.running:
                self._release_request(request)

    def admit_requests(self, num_lookahead_tokens: int) -> None:
        """Allocate a slot, and pages through the first draft, to waiting requests that fit."""
        if not self.waiting:
            return
        manager = self.kv_cache_manager
        token_budget = self._max_num_tokens - sum(
            allocation.num_unprefilled + self._tokens_per_decode
            for allocation in self.running.values()
        )
        while self.waiting and len(self.running) < self._max_batch_size and token_budget > 0:
            request = next(iter(self.waiting))
            length, cached_pages = len(request.token_ids), manager.find_cached_pages(request)
            num_pages = manager.count_required_pages(length + num_lookahead_tokens, cached_pages)
            # Keep a free page per running request, or the new one would be preempted at once.
            if num_pages + len(self.running) > manager.num_free_pages:
                break
            cached_tokens = len(cached_pages) * manager.page_size
            token_budget -= length - 1 - cached_tokens + self._tokens_per_decode
            if token_budget < 0 and self.running and not self._chunked_prefill:
                break
            del self.waiting[request]
            if request.cached_tokens is None:
                request.cached_tokens = cached_tokens
            request.allocation = self.running[request] = self._new_requests[request] = (
                manager.allocate_request(request, length + num_lookahead_tokens, cached_pages)
            )

    def schedule_batch(self) -> ScheduledBatch:
        """Select the next step's work, decodes first. It changes no state."""
        decoding = [
            (request, allocation)
            for request, allocation in self.running.items()
            if not allocation.num_unprefilled
            and (request.num_remaining_tokens > 1 or not allocation.num_inflight_tokens)
        ]
        batch = ScheduledBatch(decoding, [], len(decoding), 0)
        token_budget = self._max_num_tokens - len(decoding) * self._tokens_per_decode
        for request, allocation in self.running.items():
            if chunk_len := min(allocation.num_unprefilled, max(token_budget, 0)):
                start = allocation.prefill_end - allocation.num_unprefilled
                batch.chunks.append(
                    PrefillChunk(request, allocation.slot, start, start + chunk_len)
                )
                batch.size += 1
                batch.num_prefill_tokens += chunk_len
                token_budget -= chunk_len + self._tokens_per_decode
                if token_budget >= 0:
                    decoding.append((request, allocation))
        return batch

    def try_start_batch(
        self, batch: ScheduledBatch, max_emitted_tokens: int, num_lookahead_tokens: int
    ) -> bool:
        """Allocate the pages of `batch` and mark it as in flight.

        The pages cover `num_lookahead_tokens` past each root, wherever the step in flight leaves
        that root. If they run out, preempt one request and return False: `batch` is then invalid.
        """
        allocate_pages = self.kv_cache_manager.allocate_pages
        for request, allocation in batch.decoding:
            length = min(len(request.token_ids) + allocation.num_inflight_tokens, request.max_len)
            if not allocate_pages(allocation.slot, length + num_lookahead_tokens):
                self._preempt_newest_request()
                return False
        for chunk in batch.chunks:
            self.running[chunk.request].num_unprefilled -= chunk.end - chunk.start
        for index, (request, allocation) in enumerate(batch.decoding):
            allocation.num_inflight_tokens += max_emitted_tokens
            if not allocation.has_decoded:
                allocation.has_decoded = True
                if request.needs_prompt_logprobs:
                    batch.prompt_logprob_indices.append(index)
        batch.max_emitted_tokens = max_emitted_tokens
        return True

    def complete_batch(self, batch: ScheduledBatch) -> None:
        """Release the finished requests of `batch`, once its tokens have been appended."""
        for request, allocation in batch.decoding:
            allocation.num_inflight_tokens -= batch.max_emitted_tokens
            if request.finish_reason and request.allocation is allocation:
                self._release_request(request)

    def take_output(self) -> SchedulerOutput:
        """Return the changes since the last call."""
        new_requests, self._new_requests = list(self._new_requests.items()), {}
        return SchedulerOutput(new_requests, *self.kv_cache_manager.take_updates())

    def _preempt_newest_request(self) -> None:
        """Drop a request's pages and in-flight tokens. Readmission prefills what is not cached."""
        request = next(reversed(self.running))
        self._release_request(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.num_preemptions += 1

    def _release_request(self, request: Request) -> None:
        self.kv_cache_manager.release_request(request, self.running.pop(request))
        self._new_requests.pop(request, None)
        request.allocation = None
