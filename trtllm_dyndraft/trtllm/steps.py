"""Tracks each of TensorRT-LLM's steps from its choice to its results, which overlap delays."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtllm_dyndraft.core.broadcast import IndexedOutcome
from trtllm_dyndraft.core.policy import Choice, Load

_NUM_DRAFTS_ATTRIBUTE = "dyndraft_num_drafts"
"""Set on each request: the number of tokens that its latest step drafts for the next."""
_STALE_ATTRIBUTE = "dyndraft_is_stale"
"""Set on each request that has run at length 0, where TensorRT-LLM does not update the drafter."""


@dataclass(slots=True)
class StepOutcome(IndexedOutcome):
    """An outcome on one rank, with the further fields of the iteration stats."""

    latency_ms: float = 0.0
    """Set for every step, whereas `step_ms` is set only for steady decoding steps."""
    num_emitted: int = 0
    used_graph: bool = False
    is_stale: np.ndarray | None = None
    """[requests] Aligned with `num_drafted`."""

    def drop_stale_requests(self) -> StepOutcome:
        """Return the outcome for a policy: stale requests' rejections say nothing of others."""
        if self.is_stale is None or not self.load.num_stale:
            return self
        is_fresh = ~self.is_stale
        return replace(
            self, num_drafted=self.num_drafted[is_fresh], num_accepted=self.num_accepted[is_fresh]
        )


@dataclass(slots=True)
class TrackedStep:
    index: int
    load: Load
    choice: Choice
    request_ids: set[int]
    num_drafts: dict[int, int]
    """By decoding request id: the draft tokens that this step verifies, without padding."""
    start_time: float
    stale_ids: set[int]
    """The requests that were stale before this step."""
    is_steady: bool
    """Whether the step only continues earlier requests, so that it has no prefill or idle time."""
    used_graph: bool = False


def build_load(batch: Any) -> Load:
    """Describe a `ScheduledRequests`, without the dummy request of an idle rank."""
    decoding = [request for request in batch.generation_requests if not request.is_dummy]
    prefilling = [request for request in batch.context_requests if not request.is_dummy]
    return Load(
        batch_size=len(decoding) + len(prefilling),
        num_decoding=len(decoding),
        num_cached_tokens=sum(request.get_num_tokens(0) for request in decoding),
        num_prefill_tokens=sum(request.context_chunk_size for request in prefilling),
        num_stale=sum(hasattr(request, _STALE_ATTRIBUTE) for request in decoding),
    )


class StepTracker:
    """The steps in flight, oldest first."""

    def __init__(self, *, is_pipelined: bool = False, drafts_in_prefill: bool = True) -> None:
        self._is_pipelined, self._drafts_in_prefill = is_pipelined, drafts_in_prefill
        self._steps: deque[TrackedStep] = deque()
        self._num_started = 0
        self._last_finish_time = 0.0

    def start_step(self, batch: Any, load: Load, choice: Choice) -> TrackedStep:
        draft_len = choice.draft_len
        num_drafts = {
            request.py_request_id: getattr(request, _NUM_DRAFTS_ATTRIBUTE, None)
            for request in batch.generation_requests
            if not request.is_dummy
        }
        requests = [*batch.context_requests, *batch.generation_requests]
        stale_ids = {r.py_request_id for r in requests if hasattr(r, _STALE_ATTRIBUTE)}
        for request in requests:
            has_drafts = self._drafts_in_prefill or request.py_request_id in num_drafts
            setattr(request, _NUM_DRAFTS_ATTRIBUTE, draft_len if has_drafts else 0)
            if draft_len == 0:
                setattr(request, _STALE_ATTRIBUTE, True)
        step = TrackedStep(
            index=self._num_started,
            load=load,
            choice=choice,
            request_ids={request.py_request_id for request in requests},
            num_drafts={key: min(count or 0, draft_len) for key, count in num_drafts.items()},
            stale_ids=stale_ids,
            start_time=time.perf_counter(),
            is_steady=not batch.context_requests and None not in num_drafts.values(),
        )
        self._steps.append(step)
        self._num_started += 1
        return step

    def record_graph_replay(self) -> None:
        if self._steps:
            self._steps[-1].used_graph = True

    def finish_step(
        self, requests: Sequence[Any], previous_lens: Mapping[int, int]
    ) -> StepOutcome | None:
        """Close the step that sampled `requests`.

        `previous_lens` has, by id, the token count before this step of each unfinished request.
        """
        now = time.perf_counter()
        request_ids = {request.py_request_id for request in requests}
        while self._steps and not request_ids <= self._steps[0].request_ids:
            self._steps.popleft()  # Its forward pass failed or was cancelled.
        if not self._steps:
            return None
        step = self._steps.popleft()
        updated = [request for request in requests if request.py_request_id in previous_lens]
        drafting = [(r, count) for r in updated if (count := _count_drafts(r, step))]
        num_drafted = np.array([count for _, count in drafting], dtype=int)
        num_accepted = np.array([r.py_num_accepted_draft_tokens for r, _ in drafting], dtype=int)
        # With overlap, the next step's launch is in this interval, and a prefill launches slowly.
        is_timed = step.is_steady and all(later.is_steady for later in self._steps)
        start_time = self._last_finish_time
        if self._is_pipelined:  # Microbatches run concurrently.
            start_time = step.start_time
        elif not step.is_steady:
            start_time = max(start_time, step.start_time)
        latency_ms, self._last_finish_time = 1000 * (now - start_time), now
        return StepOutcome(
            load=step.load,
            choice=step.choice,
            num_drafted=num_drafted,
            num_accepted=np.minimum(num_accepted, num_drafted),  # Padding can equal a sample.
            step_ms=latency_ms if is_timed and step.index else None,
            index=step.index,
            latency_ms=latency_ms,
            num_emitted=sum(r.get_num_tokens(0) - previous_lens[r.py_request_id] for r in updated),
            used_graph=step.used_graph,
            is_stale=np.array([r.py_request_id in step.stale_ids for r, _ in drafting], dtype=bool),
        )


def _count_drafts(request: Any, step: TrackedStep) -> int:
    """Return the verified draft tokens. Since 1.4, a drafter such as NGram reports fewer."""
    count = step.num_drafts.get(request.py_request_id, 0)
    return min(count, getattr(request, "py_num_draft_tokens_verified", count))
