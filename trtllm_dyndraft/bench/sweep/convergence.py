"""The number of steps that auto needs to converge after the load or the acceptance changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from trtllm_dyndraft.bench.metrics import IterationStats

NEAR_OPTIMAL_FRACTION = 0.97
MIN_STABLE_STEPS = 20


def count_settle_steps(steps: Sequence[IterationStats], concurrency: int) -> int | None:
    """Count a phase's steps before `MIN_STABLE_STEPS` consecutive ones at a near-optimal length.

    Return None if there is no such sequence. The phase ends when its batch starts to drain. Probe
    steps are counted, but do not interrupt a sequence.
    """
    full_indices = [index for index, step in enumerate(steps) if step["batchSize"] >= concurrency]
    phase = steps[: full_indices[-1] + 1] if full_indices else []
    near_optimal_lens = _find_near_optimal_lens(phase[len(phase) // 2 :])
    start_index, stable_count = 0, 0
    for index, step in enumerate(phase):
        if step["runtimeDraftLen"] in near_optimal_lens:
            stable_count += 1
        elif step.get("numDecoding") and not step.get("isProbe"):
            start_index, stable_count = index + 1, 0
        if stable_count == MIN_STABLE_STEPS:
            return start_index
    return None


def _find_near_optimal_lens(steps: Sequence[IterationStats]) -> set[int]:
    """Return the lengths whose predicted throughput is `NEAR_OPTIMAL_FRACTION` of the best."""
    fractions = defaultdict(list)
    for step in steps:
        throughputs = step.get("predictedGoodput")
        if throughputs and not step["numPrefillTokens"]:
            for draft_len, throughput in throughputs.items():
                fractions[draft_len].append(throughput / max(throughputs.values()))
    means = {draft_len: fmean(values) for draft_len, values in fractions.items()}
    threshold = NEAR_OPTIMAL_FRACTION * max(means.values(), default=0)
    return {draft_len for draft_len, mean in means.items() if mean >= threshold}
