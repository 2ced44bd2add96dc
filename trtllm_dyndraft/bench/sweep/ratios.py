"""The ratios between a sweep's cells, each with its confidence interval."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

from trtllm_dyndraft.bench.confidence import (
    Comparison,
    RatioEstimate,
    compare_paired,
    compare_unpaired,
    estimate_ratio,
)
from trtllm_dyndraft.bench.metrics import BenchmarkMetrics
from trtllm_dyndraft.bench.sweep.results import Cell, Metric, find_fastest_cell

INTERVAL_NOTE = (
    "Brackets hold 95% confidence intervals. A ratio is inconclusive if its interval spans 1 or "
    "it has too few runs for one: raise --repeats. With *, the two sides were not interleaved, so "
    "the interval is that of a single run, and slower drift of the host is outside it."
)
_TERM_GETTERS: dict[Metric, Callable[[BenchmarkMetrics], tuple[float, float]]] = {
    "output_tokens_per_s": attrgetter("total_output_tokens", "duration_s"),
    "decode_tokens_per_s": attrgetter("decode_tokens", "decode_s"),
    "user_tokens_per_s": attrgetter("total_output_tokens", "request_s"),
}


def estimate_speedup(
    cell: Cell, references: Sequence[Cell], metric: Metric
) -> RatioEstimate | None:
    """Divide `cell` by the fastest of `references`. Return None if a side lacks `metric`."""
    fastest = find_fastest_cell(references, metric)
    if fastest is None or not (comparison := _compare_cells(cell, fastest, metric)):
        return None
    others = (_compare_cells(cell, other, metric) for other in references if other is not fastest)
    return estimate_ratio(comparison, list(filter(None, others)))


def format_speedup(cell: Cell, references: Sequence[Cell], metric: Metric) -> str:
    """Format `estimate_speedup` for a table. `cell` may be one of `references`."""
    if cell is find_fastest_cell(references, metric):
        return "reference"
    others = [reference for reference in references if reference is not cell]
    return str(estimate_speedup(cell, others, metric) or "-")


def get_run_terms(cell: Cell, metric: Metric) -> list[tuple[float, float]]:
    """Return the tokens and the seconds of each run that measured `metric`."""
    return list(filter(all, map(_TERM_GETTERS[metric], cell.runs)))


def _compare_cells(cell: Cell, reference: Cell, metric: Metric) -> Comparison | None:
    if cell.is_peer or reference.is_peer:
        runs, reference_runs = get_run_terms(cell, metric), get_run_terms(reference, metric)
        return compare_unpaired(runs, reference_runs) if runs and reference_runs else None
    terms = (map(_TERM_GETTERS[metric], side.runs) for side in (cell, reference))
    pairs = [pair for pair in zip(*terms, strict=False) if all(map(all, pair))]
    if not pairs:
        return None
    runs, reference_runs = map(list, zip(*pairs, strict=True))
    return compare_paired(runs, reference_runs, is_interleaved=cell.group_id == reference.group_id)
