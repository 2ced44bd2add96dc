"""Each speculative mode and each kind of parallelism, with a static schedule and with auto."""

import pytest

from tests.integration.trtllm.harness import (
    DRAINING_WAVE,
    IS_RC17_LAYOUT,
    STOCK_AUTO,
    build_request_batch,
    needs_rc24,
)
from tests.integration.trtllm.test_length_changes import DISAGGREGATED, KV_CACHE_V2, SCHEDULE
from tests.integration.trtllm.test_ranks import ATTENTION_DP

MODES = [
    "Eagle3",
    *(pytest.param(name, marks=needs_rc24) for name in ("MTP", "vanilla MTP", "Draft_Target")),
    *(pytest.param(name, marks=needs_rc24) for name in ("DFlash", "PARD", "SA")),
]
PIPELINE_PARALLEL = {"pipeline_parallel_size": 2}
needs_pipeline_speculation = pytest.mark.skipif(
    IS_RC17_LAYOUT, reason="stock 1.3.0rc17 raises TypeError in skip_forward at any draft length"
)


def build_mode_args(host, mode, **spec):
    host.set_toy(num_mtp_heads=4 if mode == "vanilla MTP" else 1)
    return host.build_args(mode.removeprefix("vanilla "), **spec)


def compute_first_acceptance(run):
    counts = [step["specDecodingStats"] for step in run.stats]
    num_accepted = sum(sum(count["numAcceptedByPosition"][:1]) for count in counts)
    return num_accepted / sum(count["numRequestsWithDraftTokens"] for count in counts)


@pytest.mark.parametrize("mode", MODES)
def test_ranks_agree_on_a_schedule_and_keep_their_acceptance(host, mode):
    args = build_mode_args(host, mode, draft_len_schedule=SCHEDULE) | ATTENTION_DP
    wave = build_request_batch([120, 30], rank=0) + build_request_batch(range(20, 92, 6), rank=1)
    run = host.generate(args, [wave])
    run.assert_graphs_used()
    assert {step["draft_len"] for step in run.steps} == {1, 2, 4}
    assert compute_first_acceptance(run) == pytest.approx(host.toy.acceptance, abs=0.07)


@pytest.mark.parametrize("mode", MODES)
def test_auto_finds_the_best_length_with_kv_cache_manager_v2(host, mode):
    args = build_mode_args(host, mode, draft_len_schedule="auto") | KV_CACHE_V2
    run = host.generate(args, [build_request_batch([400] * 16)])
    host.assert_auto_converged(run)
    goodputs = host.compute_goodputs(16, mode)
    draft_lens = [step["draft_len"] for step in run.steps if step["batch_size"] == 16]
    assert sum(map(goodputs.get, draft_lens)) / len(draft_lens) > 0.97 * max(goodputs.values())


@needs_rc24
def test_the_number_of_mtp_heads_limits_the_length(host):
    host.set_toy(num_mtp_heads=2)
    run = host.generate(host.build_args("MTP", draft_len_schedule=SCHEDULE), [DRAINING_WAVE])
    run.assert_graphs_used()
    assert {draft_len for _, draft_len in run.shapes} == {1, 2}


@needs_pipeline_speculation
@pytest.mark.parametrize(
    "args",
    [PIPELINE_PARALLEL, PIPELINE_PARALLEL | KV_CACHE_V2, PIPELINE_PARALLEL | ATTENTION_DP],
    ids=["v1", "v2", "attention_dp"],
)
def test_pipeline_stages_follow_auto(host, args):
    args = host.build_args(max_batch_size=8, draft_len_schedule="auto") | args
    run = host.generate(args, [build_request_batch(range(60, 180, 8))])
    host.assert_auto_converged(run)
    assert compute_first_acceptance(run) == pytest.approx(host.toy.acceptance, abs=0.07)


@needs_pipeline_speculation
def test_auto_converges_under_pipeline_parallelism(host):
    host.set_toy(acceptance=0.7)
    args = host.build_args(max_batch_size=64, draft_len_schedule="auto") | PIPELINE_PARALLEL
    run = host.generate(args, [build_request_batch([600]), build_request_batch([240] * 64)])
    host.assert_auto_converged(run, [1, 64])


@pytest.mark.parametrize("manager", [{}, KV_CACHE_V2], ids=["v1", "v2"])
@pytest.mark.parametrize("schedule", [SCHEDULE, "auto"], ids=["static", "auto"])
def test_the_generation_server_of_disaggregated_serving_varies_the_length(host, schedule, manager):
    args = host.build_args(draft_len_schedule=schedule) | DISAGGREGATED | manager
    run = host.generate(args, [build_request_batch(range(30, 270, 12), is_disaggregated=True)])
    host.assert_auto_converged(run)
    assert not any(step["has_prefill"] for step in run.steps)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"use_dynamic_tree": True, "dynamic_tree_max_topK": 2}, "verifies the whole tree"),
        ({"decoding_type": "MTP" if IS_RC17_LAYOUT else "DSpark"}, "at max_draft_len only"),
    ],
)
def test_a_schedule_that_tensorrt_llm_would_ignore_is_rejected(host, spec, cause):
    assert cause in host.get_failure_log(host.build_args(draft_len_schedule=SCHEDULE, **spec))
    assert cause in host.get_failure_log(host.build_args(**spec), **STOCK_AUTO)
