"""Dummy batches for warming up and profiling an idle engine. They bypass the scheduler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.engine.request import Request, RequestAllocation
from trtllm_dyndraft.engine.scheduler import PrefillChunk, ScheduledBatch, SchedulerOutput
from trtllm_dyndraft.ops.decode_step import FIRST_DRAFT_POSITION

NUM_DUMMY_STEPS = 2  # A dummy request has pages for this many steps.


def get_max_context_len(runner: ModelRunner) -> int:
    """Return the longest context from which a dummy request can run its steps."""
    return max(runner.target.max_seq_len - NUM_DUMMY_STEPS * (runner.limits.max_draft_len + 1), 1)


class DummyRequests:
    """Each batch is a context manager, which releases its slots on exit."""

    def __init__(self, runner: ModelRunner) -> None:
        self._max_context_len = get_max_context_len(runner)
        self._runner, self._rng = runner, np.random.default_rng(0)

    @contextmanager
    def create_decode_batch(self, batch_size: int, context_len: int) -> Iterator[ScheduledBatch]:
        """Add requests with `context_len` cached tokens. They share pages if there are too few."""
        runner, params = self._runner, SamplingParams()
        target, num_lookahead_tokens = runner.target, runner.limits.max_lookahead_tokens
        length = min(context_len, self._max_context_len) + 1
        max_len = min(length + NUM_DUMMY_STEPS * (num_lookahead_tokens + 1), target.max_seq_len)
        prompts = self._rng.integers(target.config.vocab_size, size=(batch_size, length)).tolist()
        requests = [
            (
                Request(params, ids, length, max_len, slot, 0, frozenset()),
                RequestAllocation(slot, 0),
            )
            for slot, ids in enumerate(prompts)
        ]
        pages_per_request = -(-(max_len + num_lookahead_tokens) // runner.page_size)
        updates = [
            (*divmod(index, pages_per_request), 1 + index % runner.num_pages)
            for index in range(batch_size * pages_per_request)
        ]
        runner.update_states(SchedulerOutput(requests, updates, [], [page for *_, page in updates]))
        runner.table.request_state[:batch_size, FIRST_DRAFT_POSITION] = 0
        try:
            yield ScheduledBatch(requests, [], batch_size, 0)
        finally:
            runner.update_states(SchedulerOutput([], [], list(range(batch_size)), []))
            runner.table.request_state.zero_()

    @contextmanager
    def create_prefill_batch(self, num_tokens: int) -> Iterator[ScheduledBatch]:
        """Add as few prompts as hold about `num_tokens`, within the engine's limits."""
        limits = self._runner.limits
        num_tokens = max(min(num_tokens, limits.max_num_tokens - 1), 1)
        num_prompts = -(-num_tokens // self._max_context_len)
        length = num_tokens // num_prompts
        with self.create_decode_batch(min(num_prompts, limits.max_batch_size), length) as batch:
            chunks = [
                PrefillChunk(request, allocation.slot, 0, length)
                for request, allocation in batch.decoding
            ]
            yield ScheduledBatch([], chunks, batch.size, batch.size * length)
