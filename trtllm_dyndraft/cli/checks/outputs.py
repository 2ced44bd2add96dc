"""Checks of a short run's output tokens and iteration stats."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import takewhile
from statistics import fmean
from typing import Any

from trtllm_dyndraft.cli.checks.result import CheckResult

Stats = Sequence[Mapping[str, Any]]

NUM_COMPARED_TOKENS = 32
"""In 16 bits, the width of a step changes the rounding, so long outputs drift apart."""


def check_output(outputs: list[list[int]], expected: list[list[int]]) -> CheckResult:
    pairs = list(zip(outputs, expected, strict=True))
    num_same = sum(output == reference for output, reference in pairs)
    detail = f"{num_same} of {len(pairs)} outputs equal those without speculation"
    if num_same == len(pairs):
        return CheckResult("ok", "output", detail)
    agreement = fmean(
        _compute_prefix_agreement(output, reference[:NUM_COMPARED_TOKENS])
        for output, reference in pairs
    )
    detail += f"; {agreement:.0%} of the prefix tokens agree"
    if agreement >= 0.5:
        return CheckResult(
            "note", "output", f"{detail}. Near-ties flip in 16 bits, but not in float32"
        )
    return CheckResult("FAIL", "output", detail)


def _compute_prefix_agreement(output: list[int], prefix: list[int]) -> float:
    """Return the fraction of `prefix` that comes before the first difference."""
    return sum(takewhile(bool, map(operator.eq, output, prefix))) / len(prefix)


def list_draft_lens(stats: Stats) -> list[int]:
    return sorted({step["runtimeDraftLen"] for step in stats if step["numDecoding"]})


def check_draft_lens(stats: Stats, *, must_change: bool) -> CheckResult:
    draft_lens = list_draft_lens(stats)
    if len(draft_lens) > 1:
        return CheckResult("ok", "draft length", f"changed among {draft_lens}")
    return CheckResult("FAIL" if must_change else "note", "draft length", f"stayed at {draft_lens}")


def check_graphs(stats: Stats, *, are_expected: bool) -> CheckResult:
    if not are_expected:
        return CheckResult("note", "CUDA graphs", "not in use")
    decoding = [step for step in stats if step["numDecoding"] and not step["numPrefillTokens"]]
    # Under attention data parallelism, another rank's prefill also keeps a step out of its graph.
    prefills = {step["iter"] for step in stats if step["numPrefillTokens"]}
    missed = [
        step for step in decoding if not step["usedCudaGraph"] and step["iter"] not in prefills
    ]
    if not missed:
        return CheckResult(
            "ok" if decoding else "FAIL", "CUDA graphs", f"hit in {len(decoding)} steps"
        )
    shapes = sorted({(step["batchSize"], step["runtimeDraftLen"]) for step in missed})
    detail = f"missed in {len(missed)} of {len(decoding)} steps, at (batch, length) {shapes}"
    return CheckResult("FAIL", "CUDA graphs", detail)


def check_acceptance(stats: Stats) -> CheckResult:
    """Compare acceptance of the first draft token, which every length has, over time."""
    counts = [
        (spec["numDraftedByPosition"][0], spec["numAcceptedByPosition"][0])
        for spec in (step["specDecodingStats"] for step in stats)
        if spec["numDraftTokens"]
    ]
    if len(counts) < 2:
        return CheckResult("note", "acceptance", "fewer than 2 steps drafted")
    halves = counts[: len(counts) // 2], counts[len(counts) // 2 :]
    totals = [[sum(column) for column in zip(*half, strict=True)] for half in halves]
    early, late = (accepted / drafted for drafted, accepted in totals)
    detail = f"{early:.0%} of first draft tokens in the first half, {late:.0%} in the second"
    if max(early, late) < 0.05:
        return CheckResult("FAIL", "acceptance", f"{detail}: the drafter does not match this model")
    noise = math.sqrt(early * (1 - early) * sum(1 / drafted for drafted, _ in totals))
    has_collapsed = late < early / 2 and early - late > 3 * noise
    return CheckResult("FAIL" if has_collapsed else "ok", "acceptance", detail)
