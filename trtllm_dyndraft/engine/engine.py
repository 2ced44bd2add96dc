"""One engine iteration: choose a draft length, launch a step, and process the previous step."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, NamedTuple

from trtllm_dyndraft.core.policy import Choice, DraftPolicy, FixedPolicy, Load, Outcome
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions, ShapeIndex
from trtllm_dyndraft.core.stats import build_iteration_stats
from trtllm_dyndraft.engine.device import get_hardware_label
from trtllm_dyndraft.engine.model_runner import ModelRunner, ModelRunnerOutput
from trtllm_dyndraft.engine.output_processor import process_outputs
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.engine.scheduler import ScheduledBatch, Scheduler
from trtllm_dyndraft.ops.decode_step import MAX_VERIFIED_DEPTH, NUM_DRAFTED, NUM_EMITTED
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor


class IterationResult(NamedTuple):
    stats: dict[str, Any]  # an entry of `LLM.get_stats`
    updated_requests: list[Request]


class _InFlightStep(NamedTuple):
    batch: ScheduledBatch
    load: Load
    choice: Choice
    draft_len: int  # `choice.draft_len`, or 0 if no request could draft
    output: ModelRunnerOutput


class Engine:
    """Single-threaded: its owner adds requests to `scheduler` and calls `step`."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, overlap: bool) -> None:
        self.runner, self.scheduler, self.target = runner, scheduler, runner.target
        self.hardware = get_hardware_label(runner.device)
        self.profile_path: Path | None = None  # where `save_profile` writes
        self._overlap = overlap
        self._in_flight: _InFlightStep | None = None
        self._num_iterations = 0
        self._num_lookahead_tokens = 0  # of the last step, as an estimate for new requests
        self.set_policy(FixedPolicy(0), None, ShapeIndex())

    @property
    def has_work(self) -> bool:
        return self._in_flight is not None or self.scheduler.has_requests

    @property
    def max_request_len(self) -> int:
        """The length of the longest request that fits in the KV cache with its lookahead tokens."""
        runner = self.runner
        return runner.num_pages * runner.page_size - runner.limits.max_lookahead_tokens

    def set_policy(
        self, policy: DraftPolicy, budget: BudgetOptions | None, padded_shapes: ShapeIndex
    ) -> None:
        """Set the draft policy, its `BudgetOptions`, and the shapes that batches are padded to."""
        self.policy, self._budget, self._padded_shapes = policy, budget, padded_shapes

    def step(self) -> IterationResult | None:
        """Launch a step, and complete the oldest one: with overlap, that is the previous step."""
        previous = self._in_flight
        should_wait = previous and self._may_finish_all_requests(previous)
        self._in_flight = None if should_wait else self._launch_step()
        if not self._overlap:
            previous, self._in_flight = self._in_flight, None
        return self._complete_step(previous) if previous else None

    def drain_steps(self) -> None:
        """Complete the step that can still be in flight after all requests have finished."""
        if self.scheduler.has_requests:
            raise RuntimeError(
                f"the engine is busy with {len(self.scheduler.running)} running and "
                f"{len(self.scheduler.waiting)} waiting requests: wait for them to finish first"
            )
        self.step()

    def reset_prefix_cache(self) -> None:
        """Forget all cached pages. An idle engine's slots and pages can then be overwritten."""
        self.scheduler.kv_cache_manager.reset_prefix_cache()
        self._update_runner_states()

    def _update_runner_states(self) -> None:
        output = self.scheduler.take_output()
        if output.released_slots and self.runner.limits.num_spare_slots:
            # Their cached pages need the drafter's KV before their device tables are overwritten.
            self.runner.drafter.flush_pending_states()
        self.runner.update_states(output)

    def _may_finish_all_requests(self, in_flight: _InFlightStep) -> bool:
        """Return True if every running request has `num_remaining <= draft_len + 1`.

        The caller then waits for this step, which avoids launching one that holds only padding.
        """
        chain_len = in_flight.draft_len + 1
        return all(request.num_remaining_tokens <= chain_len for request in self.scheduler.running)

    def _launch_step(self) -> _InFlightStep | None:
        scheduler, runner = self.scheduler, self.runner
        scheduler.admit_requests(self._num_lookahead_tokens)
        while (batch := scheduler.schedule_batch()).size:  # It repeats after a preemption.
            num_cached_tokens = sum([len(request.token_ids) for request, _ in batch.decoding])
            load = Load(
                batch.size, len(batch.decoding), num_cached_tokens, batch.num_prefill_tokens
            )
            choice = self.policy.choose(load)
            step = self._resolve_choice(batch, choice)
            draft_len = step.shape.draft_len
            num_lookahead_tokens = max(
                step.max_nodes - 1,
                runner.drafter.get_num_lookahead_tokens(draft_len, step.beam_width),
            )
            if draft_len == choice.draft_len:
                self._num_lookahead_tokens = num_lookahead_tokens
            if scheduler.try_start_batch(batch, step.max_emitted_tokens, num_lookahead_tokens):
                self._update_runner_states()
                output = runner.launch_step(batch, step)
                return _InFlightStep(batch, load, choice, draft_len, output)
        return None

    def _resolve_choice(self, batch: ScheduledBatch, choice: Choice) -> StepDescriptor:
        """Return the step that runs for `choice`, padded to a CUDA graph if there is one."""
        runner, limits, batch_size = self.runner, self.runner.limits, max(len(batch.decoding), 1)
        draft_len, num_tokens, budget = limits.validate_draft_len(choice.draft_len), None, None
        if draft_len and choice.num_tokens and self._budget:
            capacity = min(
                limits.max_verified_tokens, limits.max_num_tokens - batch.num_prefill_tokens
            )
            num_tokens, budget = max(min(choice.num_tokens, capacity), batch_size), self._budget
        shape = BatchDescriptor(batch_size, draft_len, num_tokens)
        if not batch.chunks:
            step = StepDescriptor(self._padded_shapes.find_padded_shape(shape) or shape, budget)
            if step in runner.decode_graphs.graphs:
                return step
        can_draft = any(
            request.params.max_draft_len != 0
            and (allocation.has_decoded or not runner.drafter.needs_prefill)
            for request, allocation in batch.decoding
        )
        if can_draft:
            return StepDescriptor(shape, budget)
        return StepDescriptor(BatchDescriptor(batch_size, 0))

    def _complete_step(self, in_flight: _InFlightStep) -> IterationResult:
        batch, load, choice, draft_len, output = in_flight
        scheduler = self.scheduler
        step_ms = output.timer.wait_elapsed_ms()
        updated_requests, num_emitted_tokens, rows = process_outputs(batch, output)
        scheduler.complete_batch(batch)

        histogram = output.acceptance_histogram
        outcome = Outcome(
            load,
            choice,
            num_drafted=rows[:, NUM_DRAFTED],
            num_accepted=rows[:, NUM_EMITTED] - 1,
            step_ms=step_ms if draft_len == choice.draft_len else None,
            acceptance_probs=None if histogram is None else histogram.numpy(),
        )
        self.policy.observe(outcome)

        self._num_iterations += 1
        stats = build_iteration_stats(outcome, rows[:, MAX_VERIFIED_DEPTH])
        stats.update(
            numActiveRequests=len(scheduler.running),
            numQueuedRequests=len(scheduler.waiting),
            numPreemptions=scheduler.num_preemptions,
            kvCacheStats=scheduler.kv_cache_manager.get_stats(),
            iter=self._num_iterations,
            timestamp=time.perf_counter(),
            iterLatencyMS=step_ms,
            numEmittedTokens=num_emitted_tokens,
            usedCudaGraph=output.used_cuda_graph,
        )
        if output.expected_acceptance is not None:
            spec_stats = stats["specDecodingStats"]
            max_depth = len(spec_stats["numDraftedByPosition"])
            spec_stats["numExpectedByPosition"] = output.expected_acceptance.tolist()[:max_depth]
        return IterationResult(stats, updated_requests)
