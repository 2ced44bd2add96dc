"""The arm `best`: the schedule that minimizes the time measured at fixed draft lengths."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from trtllm_dyndraft.bench.sweep.arms import Arm
from trtllm_dyndraft.bench.sweep.results import (
    LoadPoint,
    SweepResults,
    find_fastest_cell,
    group_by,
    select_fixed_cells,
)


def find_best_schedule(
    results: SweepResults, loads: Iterable[LoadPoint], *, allow_increase: bool = True
) -> Arm:
    """Return the schedule with the lowest total duration over `loads`.

    Without `allow_increase`, no tier's length exceeds the first tier's, as `draft_len_schedule`
    requires.
    """
    loads_by_size = group_by(
        (load for load in loads if load.concurrency), attrgetter("concurrency")
    )
    best_lens = {
        size: _find_best_len(results, loads_by_size[size]) for size in sorted(loads_by_size)
    }
    max_len = max(best_lens.values()) if allow_increase else best_lens[min(best_lens)]
    tiers = groupby(best_lens, lambda size: min(best_lens[size], max_len))
    return Arm.from_schedule({max(sizes): draft_len for draft_len, sizes in tiers}, "best ")


def _estimate_durations(results: SweepResults, load: LoadPoint) -> dict[int, float]:
    """Return the seconds of `load` at each draft length.

    Use its own cells, or else those with the same workload and concurrency.
    """
    similar_cells = [
        cell
        for cell in select_fixed_cells(results.cells)
        if (cell.load.workload, cell.load.concurrency) == (load.workload, load.concurrency)
    ]
    cells = [cell for cell in similar_cells if cell.load == load] or similar_cells
    if not (best := find_fastest_cell(cells, load.metric)):
        raise ValueError(
            f"the arm 'best' needs fixed lengths at concurrency {load.concurrency} of "
            f"{load.workload}: add some to the arms"
        )
    best_s = best.total.duration_s / best.total.completed * load.num_requests
    return {c.fixed_len or 0: best_s * (best.get_speedup(c, load.metric) or 1) for c in cells}


def _find_best_len(results: SweepResults, loads: list[LoadPoint]) -> int:
    durations = [_estimate_durations(results, load) for load in loads]
    if not (common_lens := set(durations[0]).intersection(*durations)):
        raise ValueError("the arm 'best' needs the same fixed lengths at each load")
    return min(sorted(common_lens), key=lambda length: sum(load[length] for load in durations))
