"""Prints the results of a sweep as tables."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from statistics import stdev

from trtllm_dyndraft.bench.confidence import average_estimates
from trtllm_dyndraft.bench.sweep.ratios import INTERVAL_NOTE, estimate_speedup, format_speedup
from trtllm_dyndraft.bench.sweep.results import (
    Cell,
    LoadPoint,
    Metric,
    SweepResults,
    find_baseline,
    find_fastest_cell,
    group_by,
    merge_phases,
)
from trtllm_dyndraft.bench.tables import (
    format_number,
    print_partial_notice,
    print_table,
    print_text,
)

DECODE: Metric = "decode_tokens_per_s"


def print_sweep(results: SweepResults, against: str | None = None, details: bool = True) -> None:
    """Print every table.

    Ratios are to each load's best fixed length, or to `against`: an arm, or a peer's best arm.
    """
    arms = dict.fromkeys(cell.arm for cell in results.cells)
    if against and not any(_matches_name(arm, against) for arm in arms):
        raise ValueError(f"no arm is named {against!r}: use one of {', '.join(arms)}")
    print_partial_notice(results)
    print_text(f"{results.setup}\n")
    for workload, loads in results.group_by_workload().items():
        if details:
            _print_details(workload, loads)
        _print_throughputs(workload, loads)
        _print_ratios(workload, loads, against)
    for trace, phases in results.group_by_trace().items():
        _print_trace(trace, phases)
    if len(arms) > 1:
        print_text(f"{INTERVAL_NOTE}\n")
    startups = [
        [name, format_number(startup.seconds), format_number(startup.gpu_gib or None, 2)]
        for name, startup in results.startups.items()
        if name.startswith("engine") or startup.seconds >= 0.1
    ]
    print_table("Start-up", ["", "Seconds", "GPU GiB"], startups)


def _print_details(workload: str, loads: Mapping[LoadPoint, list[Cell]]) -> None:
    header = ["Load", "Arm", "Runs", "Tokens/s", "Spread", "Speed-up", "Decode only", "Per user"]
    header += ["Step ms", "Accepted", "Length", "Budget"]

    def format_row(cell: Cell) -> list[str]:
        total, baseline = cell.total, find_baseline(loads[cell.load])
        return [
            cell.load.label,
            cell.arm + (f" ({total.preemptions} preempted)" if total.preemptions else ""),
            str(len(cell.runs)),
            format_number(total.output_tokens_per_s),
            _format_spread(cell),
            format_speedup(cell, [baseline] if baseline else [], cell.load.metric),
            format_number(total.decode_tokens_per_s),
            format_number(total.user_tokens_per_s),
            format_number(total.decode_step_ms, 2),
            format_number(total.acceptance_length, 2),
            format_number(total.mean_draft_len),
            format_number(total.mean_token_budget, 0),
        ]

    rows = (format_row(cell) for cells in loads.values() for cell in cells if not cell.is_peer)
    print_table(f"{workload}: each arm at each load", header, rows, num_text_columns=2)


def _print_throughputs(workload: str, loads: Mapping[LoadPoint, list[Cell]]) -> None:
    def format_throughput(cell: Cell) -> str:
        if cell.load.request_rate:
            return f"{format_number(cell.total.user_tokens_per_s)} per user"
        rates = cell.total.output_tokens_per_s, cell.total.decode_tokens_per_s
        return " / ".join(map(format_number, rates))

    texts = {(c.arm, c.load): format_throughput(c) for c in chain.from_iterable(loads.values())}
    print_table(
        f"{workload}: output tokens/s, whole run / decode only",
        ["Arm", *(load.label for load in loads)],
        ([arm, *(texts.get((arm, load), "-") for load in loads)] for arm in _group_by_arm(loads)),
    )


def _print_ratios(
    workload: str, loads: Mapping[LoadPoint, list[Cell]], against: str | None
) -> None:
    def is_reference(cell: Cell) -> bool:
        return _matches_name(cell.arm, against) if against else cell.fixed_len is not None

    references = {load: list(filter(is_reference, cells)) for load, cells in loads.items()}
    rows = []
    for arm, cells in _group_by_arm(loads).items():
        if any(map(is_reference, cells)):
            continue
        estimates = []
        for cell in cells:
            load, metrics = cell.load, (cell.load.metric, DECODE)
            pair = [estimate_speedup(cell, references[load], metric) for metric in metrics]
            if any(pair):
                estimates.append(pair)
                fastest_cells = (find_fastest_cell(references[load], metric) for metric in metrics)
                names = " / ".join(fastest.arm if fastest else "-" for fastest in fastest_cells)
                rows.append([arm, load.label, names, *(str(estimate or "-") for estimate in pair)])
        if len(estimates) == len(loads) > 1:
            means = (
                str(average_estimates(column)) if all(column) else "-"
                for column in zip(*estimates, strict=True)
            )
            rows.append([arm, "Geometric mean", "", *means])
    title = f"{workload}: against {against or 'the best fixed length'}"
    header = ["Arm", "Load", "Divided by", "Whole run", "Decode only"]
    print_table(title, header, rows, num_text_columns=len(header))


def _print_trace(trace: str, arms: Mapping[str, list[Cell]]) -> None:
    phases = max(arms.values(), key=len)
    merged_cells = [merge_phases(cells) for cells in arms.values()]
    # In a partial result, an arm may lack phases. Its total is then not comparable.
    complete = [merged for merged in merged_cells if len(arms[merged.arm]) == len(phases)]
    static = [merged for merged in complete if not merged.arm.startswith("auto")]

    def format_phase(cell: Cell) -> str:
        total = cell.total
        return f"{format_number(total.output_tokens_per_s)} ({format_number(total.mean_draft_len)})"

    def format_settle_steps(cell: Cell) -> str:
        """Return the maximum over the runs."""
        steps = [count for count in cell.settle_steps if count is not None]
        return str(max(steps)) if len(steps) == len(cell.settle_steps) else "not seen"

    header = ["Arm", "Tokens/s", "Spread", "Against best static"]
    header += [f"{cell.load.concurrency} {cell.load.workload.split(',')[0]}" for cell in phases]
    rows = [
        [
            merged.arm,
            format_number(merged.total.output_tokens_per_s),
            _format_spread(merged),
            format_speedup(merged, static if merged in complete else [], "output_tokens_per_s"),
            *map(format_phase, cells),
            *["-"] * (len(phases) - len(cells)),
            ", ".join(format_settle_steps(cell) for cell in cells if cell.settle_steps),
        ]
        for merged, cells in zip(merged_cells, arms.values(), strict=True)
    ]
    title = f"Trace {trace}: output tokens/s, and by phase (with the mean draft length)"
    print_table(title, [*header, "Steps to settle"], rows)


def _matches_name(arm: str, name: str) -> bool:
    """Return whether `name` is the arm's full name or its first word, such as a peer's name."""
    return name in (arm, arm.partition(" ")[0])


def _group_by_arm(loads: Mapping[LoadPoint, list[Cell]]) -> dict[str, list[Cell]]:
    return group_by(chain.from_iterable(loads.values()), lambda cell: cell.arm)


def _format_spread(cell: Cell) -> str:
    """Return the standard deviation of the runs, as a percentage of their pooled value."""
    values = [value for run in cell.runs if (value := getattr(run, cell.load.metric))]
    if len(values) < 2:
        return "-"
    return f"±{stdev(values) / getattr(cell.total, cell.load.metric):.1%}"
