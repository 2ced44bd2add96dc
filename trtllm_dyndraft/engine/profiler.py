"""Measures step latencies on dummy requests, for the auto policy's cost model."""

from __future__ import annotations

import torch

from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions
from trtllm_dyndraft.engine.device import DeviceTimer
from trtllm_dyndraft.engine.dummy_requests import NUM_DUMMY_STEPS, DummyRequests
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor

_LAUNCH_DELAY_CYCLES = 20_000_000


class StepProfiler:
    """The embedded engine's `StepTimer`. With `use_graphs`, it captures each timed shape."""

    def __init__(self, runner: ModelRunner, budget: BudgetOptions | None, use_graphs: bool) -> None:
        self._runner, self._budget, self._use_graphs = runner, budget, use_graphs
        self._dummies = DummyRequests(runner)

    def measure_step_ms(self, shape: BatchDescriptor, context_len: int) -> float:
        step = StepDescriptor.from_shape(shape, self._budget)
        if self._use_graphs:
            self._runner.capture_decode_graph(step)
        with self._dummies.create_decode_batch(shape.batch_size, context_len) as batch:
            outputs = [self._runner.launch_step(batch, step) for _ in range(NUM_DUMMY_STEPS)]
            return min(output.timer.wait_elapsed_ms() for output in outputs)

    def measure_draft_prefill_ms(self, num_tokens: int) -> float:
        runner = self._runner
        if not runner.drafter.needs_prefill:
            return 0.0
        with self._dummies.create_prefill_batch(num_tokens) as batch:
            runner.launch_step(batch, StepDescriptor(BatchDescriptor(1, 0)))
            if runner.device.type == "cuda":  # Exclude the launch time, which overlap hides.
                torch.cuda._sleep(_LAUNCH_DELAY_CYCLES)
            timer = DeviceTimer(runner.device)
            runner.drafter.flush_pending_states()
            timer.stop()
            return timer.wait_elapsed_ms() * num_tokens / batch.num_prefill_tokens
