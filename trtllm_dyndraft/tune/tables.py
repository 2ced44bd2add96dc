"""Prints a tuning result: its settings, its predictions, and their comparison with a sweep."""

from __future__ import annotations

from trtllm_dyndraft.bench.confidence import compare_prediction, estimate_ratio
from trtllm_dyndraft.bench.sweep.arms import Arm
from trtllm_dyndraft.bench.sweep.ratios import INTERVAL_NOTE, format_speedup, get_run_terms
from trtllm_dyndraft.bench.sweep.results import Cell, Metric, SweepResults, select_fixed_cells
from trtllm_dyndraft.bench.tables import (
    format_number,
    print_partial_notice,
    print_table,
    print_text,
)
from trtllm_dyndraft.tune.context import clip_batch_sizes
from trtllm_dyndraft.tune.measurements import Measurements
from trtllm_dyndraft.tune.tuner import TuningResult

BASELINE_DRAFT_LEN = 3


def print_tuning(result: TuningResult, measurements: Measurements) -> None:
    print_partial_notice(measurements)
    print_text(f"Times are of {measurements.setup or measurements.device or 'an unknown device'}\n")
    print_table(
        f"Settings for {result.context.hardware}",
        ["Setting", "Value", "Reason"],
        (
            [
                name,
                "unchanged" if recommendation.value is None else str(recommendation.value),
                recommendation.reason,
            ]
            for name, recommendation in result.recommendations.items()
        ),
        num_text_columns=3,
    )
    _print_predictions(result)
    for note in result.list_notes():
        print_text(note)
    arms = f"0-{result.context.draft_lens[-1]},{_get_arm_name(result)}"
    print_text(f"To check it, use bench sweep --arms {arms}")


def _get_arm_name(result: TuningResult) -> str:
    schedule = (result.config.get("speculative_config") or {}).get("draft_len_schedule")
    return Arm.from_schedule(schedule).name if schedule else "off"


def _print_predictions(result: TuningResult) -> None:
    context, max_batch_size = result.context, result.config["max_batch_size"]
    perf_model = context.perf_model
    baseline_len = min(BASELINE_DRAFT_LEN, context.draft_lens[-1])
    powers_of_two = (2**power for power in range(max_batch_size.bit_length()))
    rows = []
    for size in clip_batch_sizes([*powers_of_two, *context.schedule], max_batch_size):
        draft_len, steady_state = context.get_draft_len(size), context.predict_steady_state(size)
        goodput = perf_model.predict_goodput(size, draft_len)
        rows.append(
            [
                str(size),
                str(draft_len),
                format_number(goodput),
                *(
                    format_number(goodput / perf_model.predict_goodput(size, k), 2, "x")
                    for k in (0, baseline_len)
                ),
                format_number(steady_state.tokens_per_s if steady_state else None),
                format_number(steady_state.ttft_ms if steady_state else None),
                format_number(steady_state.tpot_ms if steady_state else None, 2),
            ]
        )
    header = ["Concurrency", "Length", "Decode tokens/s", "Over off", f"Over k={baseline_len}"]
    title = "Predicted by the cost model, not measured: these ratios have no confidence interval"
    print_table(title, [*header, "With prefill", "TTFT ms", "TPOT ms"], rows)


def print_comparison(
    result: TuningResult, results: SweepResults, acceptance: str | None = None
) -> None:
    """Print the predictions beside a sweep's runs of the schedule, or else of its lengths."""
    context, max_batch_size = result.context, result.config["max_batch_size"]
    arm = _get_arm_name(result)
    header = ["Concurrency", "Arm", "Against best fixed", "Predicted", "Measured", "Ratio"]
    header += ["Predicted, decode only", "Measured", "Ratio"]
    print_text(f"\n{results.setup}\n")
    print_partial_notice(results)
    workloads = results.group_by_workload()
    matching_workloads = {
        name: loads for name, loads in workloads.items() if name.startswith(f"{acceptance},")
    }
    for workload, loads in (matching_workloads or workloads).items():
        rows = []
        for load, cells in loads.items():
            if not (size := load.concurrency) or size > max_batch_size:
                continue
            draft_len = context.get_draft_len(size)
            steady_state = context.predict_steady_state(size)
            cell = results.find_cell(arm, load) or results.find_cell(
                Arm.from_draft_len(draft_len).name, load
            )
            if cell is None:
                rows.append([str(size), f"{arm} was not run"])
                continue
            rows.append(
                [
                    str(size),
                    cell.arm,
                    format_speedup(cell, select_fixed_cells(cells), load.metric),
                    *_format_prediction(
                        steady_state.tokens_per_s if steady_state else None, cell, load.metric
                    ),
                    *_format_prediction(
                        context.perf_model.predict_goodput(size, draft_len),
                        cell,
                        "decode_tokens_per_s",
                    ),
                ]
            )
        print_table(f"{workload}: predicted and measured output tokens/s", header, rows)
    print_text(INTERVAL_NOTE)


def _format_prediction(predicted: float | None, cell: Cell, metric: Metric) -> list[str]:
    """Return the predicted rate, the measured rate and their ratio."""
    runs = get_run_terms(cell, metric)
    ratio = estimate_ratio(compare_prediction(predicted, runs)) if predicted and runs else "-"
    return [format_number(predicted), format_number(getattr(cell.total, metric)), str(ratio)]
