import pytest

from trtllm_dyndraft.bench.metrics import BenchmarkMetrics, aggregate_iteration_stats


def make_step(
    seconds, decoding, emitted, *, prefill=0, active=2, queued=0, accepted=(), preempted=4
):
    drafts = decoding if accepted else 0
    return {
        "timestamp": seconds,
        "numDecoding": decoding,
        "numEmittedTokens": emitted,
        "numPrefillTokens": prefill,
        "numActiveRequests": active,
        "numQueuedRequests": queued,
        "numPreemptions": preempted,
        "runtimeDraftLen": len(accepted),
        "tokenBudget": None,
        "specDecodingStats": {
            "numRequestsWithDraftTokens": drafts,
            "numDraftTokens": drafts * len(accepted),
            "numAcceptedTokens": sum(accepted),
            "numDraftedByPosition": [drafts] * len(accepted),
            "numAcceptedByPosition": list(accepted),
        },
    }


STEPS = [
    make_step(1.0, 0, 0, prefill=8, active=1, queued=1),
    make_step(2.0, 2, 2, prefill=8),
    make_step(2.1, 2, 5, accepted=(2, 1)),
    make_step(2.3, 2, 3, accepted=(1,)),
    make_step(2.7, 2, 3, accepted=(1, 0), active=1),  # One finishes.
    make_step(3.0, 2, 1, active=1, preempted=5),  # Under overlap, its slot runs once more.
]


def test_decode_only_runs_from_the_last_first_token_until_a_request_finishes():
    metrics = aggregate_iteration_stats(STEPS, concurrency=2)
    assert metrics.decode_tokens_per_s == pytest.approx(8 / 0.3)
    assert metrics.decode_step_ms == pytest.approx(150)


def test_a_batch_that_never_fills_has_no_decode_throughput():
    assert aggregate_iteration_stats(STEPS, concurrency=3).decode_tokens_per_s is None


def test_acceptance_is_per_verified_draft():
    metrics = aggregate_iteration_stats(STEPS, concurrency=2)
    assert metrics.acceptance_length == pytest.approx(1 + 5 / 6)
    assert metrics.acceptance_by_position == pytest.approx([4 / 6, 1 / 6])
    assert (metrics.mean_draft_len, metrics.preemptions) == (1, 1)


def test_runs_pool_by_their_totals_and_not_by_their_ratios():
    fast = BenchmarkMetrics(
        total_output_tokens=100, duration_s=1, drafts=1, accepted_by_position=[1, 1]
    )
    slow = BenchmarkMetrics(
        total_output_tokens=100, duration_s=4, drafts=3, accepted_by_position=[1]
    )
    pooled = BenchmarkMetrics.from_runs([fast, slow])
    assert (pooled.output_tokens_per_s, pooled.acceptance_by_position) == (40, [0.5, 0.25])
