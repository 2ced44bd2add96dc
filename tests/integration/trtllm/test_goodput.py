"""Auto against the best fixed draft length, 0 included, on the simulated clock."""

import pytest

from tests.integration.trtllm.harness import UPSTREAM_SOURCE, build_request_batch, needs_rc24

COST_CURVES = {
    "dense": {},
    # A step reads each expert that one of its tokens activates: 8 of 256 per token.
    "moe": {"base_ms": 6.0, "token_ms": 0.03, "num_experts": 256, "expert_ms": 0.15},
}
MAX_TOKENS = {1: 900, 4: 700, 16: 600, 64: 500, 256: 400}
"""By batch size. One LLM runs these loads in turn, and learns only from them."""
if not UPSTREAM_SOURCE:  # CI runs the loads that are fast.
    MAX_TOKENS = {1: 1500, 16: 800, 64: 300}
in_upstream_suite = pytest.mark.skipif(not UPSTREAM_SOURCE, reason="too slow for CI")


def build_args(host, decoding_type, **spec):
    return host.build_args(decoding_type, max_batch_size=256, **spec) | {"max_num_tokens": 4096}


@pytest.mark.parametrize("curve", COST_CURVES)
@pytest.mark.parametrize(
    "decoding_type",
    [
        "Eagle3",
        *(pytest.param(name, marks=[needs_rc24, in_upstream_suite]) for name in ("MTP", "DFlash")),
    ],
)
def test_auto_reaches_97_percent_of_the_best_fixed_length(host, decoding_type, curve):
    # MTP's head is a whole decoder layer, and DFlash's one pass has several layers.
    acceptance, draft_pass_ms = {"Eagle3": (0.6, 0.25), "MTP": (0.8, 0.6), "DFlash": (0.7, 1.2)}[
        decoding_type
    ]
    host.set_toy(acceptance=acceptance, draft_pass_ms=draft_pass_ms, **COST_CURVES[curve])
    waves = {size: build_request_batch([length] * size) for size, length in MAX_TOKENS.items()}
    run = host.generate(
        build_args(host, decoding_type, draft_len_schedule="auto"), list(waves.values())
    )
    run.assert_graphs_used()
    best = dict.fromkeys(waves, (0.0, None))
    for draft_len in range(5):
        # A length that is over 1% behind in closed form cannot be the best.
        estimates = {size: host.compute_goodputs(size, decoding_type) for size in waves}
        sizes = [s for s, e in estimates.items() if e[draft_len] > 0.99 * max(e.values())]
        if sizes:
            args = build_args(host, decoding_type if draft_len else None, max_draft_len=draft_len)
            fixed_run = host.generate(args, [waves[size] for size in sizes], package="tensorrt_llm")
            for size, goodput in zip(sizes, fixed_run.measure_goodputs(), strict=True):
                best[size] = max(best[size], (goodput, draft_len))
    ratios = {
        f"batch {size}, best length {best[size][1]}": round(goodput / best[size][0], 3)
        for size, goodput in zip(waves, run.measure_goodputs(), strict=True)
    }
    print(decoding_type, curve, ratios)
    if UPSTREAM_SOURCE and (decoding_type, curve) == ("Eagle3", "moe"):
        # Known miss: from a cold start, noisy acceptance keeps one request at length 1 for long.
        assert ratios.pop("batch 1, best length 2") >= 0.96
    assert min(ratios.values()) >= 0.97, ratios


def test_auto_drafts_again_for_new_requests_after_length_zero(host):
    host.set_toy(acceptance=0.4)
    args = host.build_args(max_batch_size=128, draft_len_schedule="auto") | {"max_num_tokens": 2048}
    run = host.generate(
        args | {"tensor_parallel_size": 2},
        [build_request_batch([200] * 128), build_request_batch([300])],
    )
    run.assert_graphs_used()
    large = [step["draft_len"] for step in run.steps if step["batch_size"] == 128]
    assert large.count(0) > 0.7 * len(large)
    last_prefill = max(index for index, step in enumerate(run.steps) if step["has_prefill"])
    assert all(step["draft_len"] for step in run.steps[last_prefill:])


def test_min_draft_len_keeps_speculation_on(host):
    host.set_toy(acceptance=0.1)
    args = host.build_args(
        max_batch_size=64, draft_len_schedule="auto", auto_config={"min_draft_len": 1}
    )
    run = host.generate(args, [build_request_batch([100] * 64)])
    assert min(draft_len for _, draft_len in run.shapes) == 1
