"""Finds the non-increasing schedule with the least goodput loss, by dynamic programming."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trtllm_dyndraft.config.schedule import Schedule, get_draft_len_for_batch_size
from trtllm_dyndraft.tune.performance_model import PerformanceModel

COMMON_SIZE_WEIGHT = 4
"""The loss weight of powers of two and the largest batch, the usual concurrency limits."""

Tiers = tuple[tuple[int, int], ...]


def optimize_schedule(
    perf_model: PerformanceModel, sizes: Sequence[int], draft_lens: range, is_padded: bool
) -> dict[int, int]:
    """Minimise the weighted squares of each size's relative goodput loss against its best length.

    Latency is not monotonic in the batch size. With `is_padded`, each size therefore has the
    minimum latency from itself to the end of its tier: see `select_graph_batch_sizes`.
    """
    step_ms = {
        draft_len: [perf_model.predict_step_ms(size, draft_len) for size in sizes]
        for draft_len in draft_lens
    }
    goodputs = {
        draft_len: [perf_model.predict_goodput(size, draft_len) for size in sizes]
        for draft_len in draft_lens
    }
    max_goodputs = [max(column) for column in zip(*goodputs.values(), strict=True)]
    weights = [1 if n & (n - 1) and n != sizes[-1] else COMMON_SIZE_WEIGHT for n in sizes]

    # solutions[n][k]: the minimum loss and its tiers, for the first n sizes and a last length of k.
    solutions: list[dict[int, tuple[float, Tiers]]] = [{draft_lens[-1] + 1: (0.0, ())}]
    for last, bound in enumerate(sizes):
        best_by_len = {}
        for draft_len in draft_lens:
            options, tier_loss, padded_ms = [], 0.0, math.inf
            for first in range(last, -1, -1):
                unpadded_ms = step_ms[draft_len][first]
                padded_ms = min(padded_ms, unpadded_ms) if is_padded else unpadded_ms
                goodput_ratio = (
                    goodputs[draft_len][first] * unpadded_ms / padded_ms / max_goodputs[first]
                )
                tier_loss += weights[first] * max(1 - goodput_ratio, 0) ** 2
                options += [
                    (loss + tier_loss, (*tiers, (bound, draft_len)))
                    for previous_len, (loss, tiers) in solutions[first].items()
                    if previous_len > draft_len
                ]
            best_by_len[draft_len] = min(options)
        solutions.append(best_by_len)
    return dict(min(solutions[-1].values())[1])


def select_graph_batch_sizes(
    perf_model: PerformanceModel, sizes: Sequence[int], schedule: Schedule
) -> list[int]:
    """Return `sizes` without those that are slower than a larger size of the same tier."""
    selected: list[int] = []
    for size in reversed(sizes):
        draft_len = get_draft_len_for_batch_size(schedule, size)
        next_size = selected[-1] if selected else size
        step_ms, next_ms = (perf_model.predict_step_ms(n, draft_len) for n in (size, next_size))
        if step_ms <= next_ms or draft_len != get_draft_len_for_batch_size(schedule, next_size):
            selected.append(size)
    return selected[::-1]
