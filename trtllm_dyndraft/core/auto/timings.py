"""Collects step latencies at start-up."""

from __future__ import annotations

from collections.abc import Iterable

from trtllm_dyndraft.core.auto.cost_model import CostModel, Timing
from trtllm_dyndraft.core.policy import EngineCapabilities
from trtllm_dyndraft.core.shapes import BatchDescriptor, StepTimer

_GRAPH_NOISE, _EAGER_NOISE = 0.002, 0.08
_REMEASURE_RATIO = 1.04
"""A graph whose residual ratio exceeds this is timed once more, in case the device stalled."""


class TimingCollector:
    """Keeps the minimum measured latency of each shape and context length."""

    def __init__(
        self,
        timer: StepTimer | None,
        capabilities: EngineCapabilities,
        profile_timings: Iterable[Timing] = (),
    ) -> None:
        self.timer, self._capabilities = timer, capabilities
        self._profile_timings = list(profile_timings)
        self.measured: dict[tuple[BatchDescriptor, int], Timing] = {}
        self._remeasured: set[tuple[BatchDescriptor, int]] = set()

    def measure_shape(self, shape: BatchDescriptor, context_len: int) -> None:
        assert self.timer
        step_ms = self.timer.measure_step_ms(shape, context_len)
        if previous := self.measured.get((shape, context_len)):
            step_ms = min(step_ms, previous.step_ms)
        noise = _GRAPH_NOISE if self._capabilities.graph_batch_sizes else _EAGER_NOISE
        self.measured[shape, context_len] = Timing(
            shape=shape, context_len=context_len, step_ms=step_ms, noise=noise
        )

    def fit_cost_model(self) -> CostModel:
        """Fit all timings. Graph timings have little noise, so outliers are measured again."""
        capabilities = self._capabilities
        timings = [*self._profile_timings, *self.measured.values()]
        model = CostModel(
            timings,
            capabilities.budget,
            capabilities.max_draft_steps,
            has_mask_tokens=capabilities.has_mask_tokens,
            supports_experts=capabilities.supports_experts,
        )
        outliers = [
            key
            for key in self.measured
            if key not in self._remeasured and model.get_residual_ratio(key[0]) > _REMEASURE_RATIO
        ]
        if not (outliers and capabilities.graph_batch_sizes):
            return model
        self._remeasured.update(outliers)
        for key in outliers:
            self.measure_shape(*key)
        return self.fit_cost_model()
