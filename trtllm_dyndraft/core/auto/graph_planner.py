"""Selects the shapes that get a CUDA graph under auto."""

from __future__ import annotations

import math

import numpy as np

from trtllm_dyndraft.core.auto.acceptance import (
    build_synthetic_histogram,
    compute_acceptance_curves,
    interpolate_curves,
)
from trtllm_dyndraft.core.auto.candidate_shapes import find_candidate_graphs, get_candidate_shapes
from trtllm_dyndraft.core.auto.cost_model import CostModel
from trtllm_dyndraft.core.auto.timings import TimingCollector
from trtllm_dyndraft.core.policy import EngineCapabilities
from trtllm_dyndraft.core.shapes import BatchDescriptor, ShapeIndex

MAX_TIMED_GRAPHS = 144
"""A limit below `max_graphs`, because capturing and timing each graph adds start-up time."""

# The synthetic workloads: conditional acceptance rates, batches that mix them, context lengths.
_RATES = (0.0, 0.1, 0.25, 0.35, 0.5, 0.6, 0.7, 0.75, 0.82, 0.9, 0.97)
_RATE_MIXES = ((0.9, 0.35), (0.9, 0.1, 0.1, 0.1), (0.8, 0.5))
_CONTEXT_WEIGHTS = {128: 0.25, 512: 1.0, 2048: 0.25}
_GRAPHS_PER_FIT = 6
_MIN_LOSS_REDUCTION = 0.003
"""Planning stops when no graph lowers the loss, summed over all workloads, by this much."""


def plan_graphs(
    capabilities: EngineCapabilities, collector: TimingCollector
) -> list[BatchDescriptor]:
    """Greedily select the graphs that lower the goodput loss most on synthetic workloads.

    With a timer, each selected graph is timed, and the cost model is refitted every
    `_GRAPHS_PER_FIT` graphs. If a graph is slower than predicted, a similar one is selected later.
    """
    max_graphs = capabilities.max_graphs
    if collector.timer:
        max_graphs = min(max_graphs, MAX_TIMED_GRAPHS)
    candidates = _list_candidates(capabilities, max_graphs)
    if not candidates:
        return []
    workloads = _SyntheticWorkloads(capabilities, candidates)
    selected: list[int] = []

    def select_candidate(index: int) -> None:
        selected.append(index)
        if collector.timer:
            collector.measure_shape(candidates[index], capabilities.typical_context_len)

    # Each batch size that can draft gets its smallest chain and its smallest budget, so that it
    # can disable speculation and probe at low cost.
    drafting_sizes = {shape.batch_size for shape in candidates if shape.draft_len}
    smallest_indices: dict[tuple[int, bool], int] = {}
    for index, shape in enumerate(candidates):
        if shape.batch_size in drafting_sizes:
            smallest_indices.setdefault((shape.batch_size, bool(shape.num_tokens)), index)
    for index in list(smallest_indices.values())[:max_graphs]:
        select_candidate(index)
    while (num_selected := len(selected)) < max_graphs:
        losses = workloads.compute_losses(collector.fit_cost_model())
        for _ in range(min(_GRAPHS_PER_FIT, max_graphs - num_selected)):
            reductions = (losses[selected].min(0, initial=1) - losses).clip(0).sum(1)
            if reductions.max() >= _MIN_LOSS_REDUCTION:
                select_candidate(int(reductions.argmax()))
        if len(selected) == num_selected:
            break
    shapes = [candidates[index] for index in selected]
    if not collector.timer:
        # Unmeasured predictions may be wrong, so fill the remaining capacity, smallest first.
        by_size = sorted(candidates, key=lambda shape: shape.num_target_tokens)
        shapes = list(dict.fromkeys([*shapes, *by_size]))[:max_graphs]
    return sorted(shapes, key=lambda shape: (*shape[:2], shape.num_target_tokens))


def _list_candidates(capabilities: EngineCapabilities, max_graphs: int) -> list[BatchDescriptor]:
    max_size = capabilities.max_batch_size
    sizes = sorted({size for size in capabilities.graph_batch_sizes or () if size <= max_size})
    # Descending, and subsampled until each size can have three graphs.
    sizes = sizes[:: -max(math.ceil(3 * len(sizes) / max_graphs), 1)]
    # With a budget, padding requests add no target tokens, so a few sizes serve all batches.
    budget_sizes = sizes[:1]
    for size in sizes:
        if size <= max(budget_sizes[-1] / 2, budget_sizes[-1] - 64):
            budget_sizes.append(size)
    return [
        shape
        for size in reversed(sizes)
        for shape in get_candidate_shapes(capabilities, size)
        if not shape.num_tokens or size in budget_sizes
    ]


class _SyntheticWorkloads:
    """The product of graph batch sizes, context lengths and acceptance curves."""

    def __init__(self, capabilities: EngineCapabilities, candidates: list[BatchDescriptor]) -> None:
        budget = capabilities.budget

        def build_histogram(rate: float, match_len: int = 0) -> np.ndarray:
            return build_synthetic_histogram([rate] * capabilities.max_draft_len, budget, match_len)

        mixes = [*((rate,) for rate in _RATES), *(_RATE_MIXES if budget else ())]
        histograms = [np.mean([build_histogram(rate) for rate in mix], axis=0) for mix in mixes]
        if budget and budget.max_match_len:
            histograms.append(build_histogram(0.5, budget.max_match_len))
        all_curves = [compute_acceptance_curves(histogram) for histogram in histograms]

        self._candidates = candidates
        # A batch size, the indices of its candidates, and [indices, curves] tokens per request.
        self._batches: list[tuple[int, list[int], np.ndarray]] = []
        graphs, indices = ShapeIndex(candidates), {s: i for i, s in enumerate(candidates)}
        for batch_size in capabilities.graph_batch_sizes or ():
            # Length 0 may also pad to any larger size.
            shapes = [s for s in candidates if s.batch_size >= batch_size and not s.draft_len]
            if shapes := [*dict.fromkeys([*find_candidate_graphs(graphs, batch_size), *shapes])]:
                draft_lens = np.array([shape.draft_len for shape in shapes])
                draft_tokens = np.array([s.num_target_tokens / batch_size - 1 for s in shapes])
                # Only in a small batch are all requests likely to be in a suffix match at once.
                curves = all_curves if batch_size <= 32 else all_curves[: len(mixes)]
                emitted = [1 + interpolate_curves(c, draft_lens, draft_tokens) for c in curves]
                self._batches.append(
                    (batch_size, [indices[s] for s in shapes], np.array(emitted).T)
                )

    def compute_losses(self, cost_model: CostModel) -> np.ndarray:
        """Return [candidates, workloads]: the loss against the best shape, or 1 at another size."""
        features, blocks = cost_model.build_features(self._candidates), []
        for batch_size, indices, emitted in self._batches:
            # Concurrency limits are mostly powers of two.
            size_weight = 1 if batch_size.bit_count() == 1 else 0.1
            for context_len, context_weight in _CONTEXT_WEIGHTS.items():
                step_ms = cost_model.predict_step_ms(features, batch_size * context_len)
                goodputs = emitted / step_ms[indices, None]
                regret = 1 - goodputs / goodputs.max(0)
                blocks.append(np.ones((len(self._candidates), emitted.shape[1])))
                # The quadratic term penalises one large regret more than several small ones.
                loss = size_weight * context_weight * regret * (1 + 50 * regret)
                blocks[-1][indices] = np.minimum(loss, 1)
        return np.hstack(blocks)
