"""The statistics of one iteration, under TensorRT-LLM's key names."""

from __future__ import annotations

from typing import Any

import numpy as np

from trtllm_dyndraft.core.policy import Outcome


def build_iteration_stats(
    outcome: Outcome, draft_depths: np.ndarray | None = None
) -> dict[str, Any]:
    """Return a `get_stats` entry. Pass each request's `draft_depths` if drafts are trees."""
    load, choice = outcome.load, outcome.choice
    drafted = count_by_position(outcome.num_drafted if draft_depths is None else draft_depths)
    num_drafting, num_accepted = drafted[0] if drafted else 0, int(outcome.num_accepted.sum())
    return {
        "iterLatencyMS": outcome.step_ms,
        "batchSize": load.batch_size,
        "numDecoding": load.num_decoding,
        "numPrefillTokens": load.num_prefill_tokens,
        "runtimeDraftLen": choice.draft_len,
        "tokenBudget": choice.num_tokens,
        "isProbe": choice.is_probe,
        "predictedGoodput": choice.goodputs,
        "specDecodingStats": {
            "numDraftTokens": int(outcome.num_drafted.sum()),
            "numAcceptedTokens": num_accepted,
            "numRequestsWithDraftTokens": num_drafting,
            "acceptanceLength": 1 + num_accepted / num_drafting if num_drafting else 0.0,
            "numDraftedByPosition": drafted,
            "numAcceptedByPosition": count_by_position(outcome.num_accepted, len(drafted)),
        },
    }


def count_by_position(lengths: np.ndarray, min_size: int = 0) -> list[int]:
    """Return the number of `lengths` that are >= 1, >= 2, and so on, padded to `min_size`."""
    return np.bincount(lengths, minlength=min_size + 1)[:0:-1].cumsum()[::-1].tolist()
