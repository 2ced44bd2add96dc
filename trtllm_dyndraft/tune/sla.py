"""Checks the predicted TTFT and TPOT of each batch size against the SLA."""

from __future__ import annotations

from typing import NamedTuple

from trtllm_dyndraft.tune.context import TuningContext


class SlaResult(NamedTuple):
    batch_size: int | None
    """The largest batch that meets the SLA, if there is one."""
    message: str


def check_sla(context: TuningContext) -> SlaResult | None:
    """Return the result, with the nearest feasible SLA on failure, or None without an SLA."""
    constraints = context.constraints
    limits = {"ttft_ms": constraints.max_ttft_ms, "tpot_ms": constraints.max_tpot_ms}
    if not any(limits.values()):
        return None
    states = {
        size: state for size in context.batch_sizes if (state := context.predict_steady_state(size))
    }
    if not states:
        return SlaResult(None, "The SLA was not checked: give --input-len and --output-len.")

    def format_latencies(size: int) -> str:
        ttft_ms, tpot_ms = states[size].ttft_ms, states[size].tpot_ms
        return f"TTFT {ttft_ms:.1f} ms and TPOT {tpot_ms:.2f} ms at concurrency {size}"

    # A ratio is the larger of TTFT / max_ttft_ms and TPOT / max_tpot_ms.
    ratios = {
        size: max(getattr(state, name) / limit for name, limit in limits.items() if limit)
        for size, state in states.items()
    }
    if not (passing_sizes := [size for size, ratio in ratios.items() if ratio <= 1]):
        nearest = min(ratios, key=lambda size: ratios[size])
        return SlaResult(
            None, f"The SLA cannot be met. The nearest that can: {format_latencies(nearest)}."
        )
    if constraints.concurrency and passing_sizes[-1] < context.batch_sizes[-1]:
        return SlaResult(
            passing_sizes[-1],
            "The SLA cannot be met by one replica, which gives "
            f"{format_latencies(context.batch_sizes[-1])}. "
            f"The nearest load that meets it: {format_latencies(passing_sizes[-1])}.",
        )
    return SlaResult(passing_sizes[-1], f"The SLA is met: {format_latencies(passing_sizes[-1])}.")
