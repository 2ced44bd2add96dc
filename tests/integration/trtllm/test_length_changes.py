"""What goes wrong in TensorRT-LLM when the draft length changes, and that the hooks repair it."""

from collections import Counter

import pytest
from scipy import stats

from tests.integration.trtllm.harness import (
    DRAINING_WAVE,
    IS_RC17_LAYOUT,
    build_request_batch,
    needs_rc24,
)

KV_CACHE_V2 = {"kv_cache_config": {"use_kv_cache_manager_v2": True, "max_tokens": 200_000}}
NO_OVERLAP = {"disable_overlap_scheduler": True}
DISAGGREGATED = {"cache_transceiver_config": {"backend": "DEFAULT"}}
SCHEDULE = {2: 4, 6: 2, 16: 1}
TARGET_PROBS, DRAFT_PROBS = [0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]


def cycle_draft_lens(host, draft_lens):
    """Make the steps run `draft_lens` in turn, whatever the schedule says."""
    host.inject_code(
        "import itertools\n"
        "from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor\n"
        f"draft_lens = itertools.cycle({draft_lens})\n"
        "handle = PyExecutor._handle_dynamic_draft_len\n"
        "def handle_next_len(self, scheduled_batch):\n"
        "    self.model_engine.spec_config.draft_len_schedule = {999: next(draft_lens)}\n"
        "    handle(self, scheduled_batch)\n"
        "PyExecutor._handle_dynamic_draft_len = handle_next_len"
    )


def compute_p_value(run):
    """Test the sampled tokens against the target's distribution."""
    counts = Counter(token for output in run.outputs for token in output)
    expected = [prob * counts.total() for prob in TARGET_PROBS]
    return stats.chisquare([counts[token] for token in range(4)], expected).pvalue


@needs_rc24
@pytest.mark.parametrize(
    ("decoding_type", "draft_lens", "args"),
    [
        ("Eagle3", [1, 4], {}),
        ("Eagle3", [0, 3, 3], {}),
        ("MTP", [1, 4, 0, 2], NO_OVERLAP),
        ("DFlash", [1, 4, 0, 2, 2], {}),
        ("PARD", [1, 4, 0, 2, 2], NO_OVERLAP),
    ],
)
def test_rejection_sampling_is_exact_while_the_length_changes(
    host, decoding_type, draft_lens, args
):
    host.set_toy(target_probs=TARGET_PROBS, draft_probs=DRAFT_PROBS)
    cycle_draft_lens(host, draft_lens)
    spec = {"draft_len_schedule": {16: 4}, "use_rejection_sampling": True}
    args = host.build_args(decoding_type, **spec) | args | {"cuda_graph_config": None}
    waves = [build_request_batch([400] * 16, temperature=1.0)]
    assert compute_p_value(host.generate(args, waves)) > 1e-3
    if decoding_type == "Eagle3":
        assert compute_p_value(host.generate(args, waves, package="tensorrt_llm")) < 1e-6


@needs_rc24
@pytest.mark.parametrize("is_disaggregated", [False, True])
def test_rejection_sampling_is_exact_under_auto(host, is_disaggregated):
    host.set_toy(target_probs=TARGET_PROBS, draft_probs=DRAFT_PROBS)
    args = host.build_args(draft_len_schedule="auto", rejection_sample_method="standard")
    wave = build_request_batch([6] * 200 + list(range(100, 900, 50)), temperature=1.0)
    for request in wave if is_disaggregated else ():
        request["context_tokens"] = [3, 1, 1, 1, 1]
    run = host.generate(args | (DISAGGREGATED if is_disaggregated else {}), [wave])
    run.outputs = [output[1:] for output in run.outputs]
    host.assert_auto_converged(run)
    assert compute_p_value(run) > 1e-3


@pytest.mark.skipif(not IS_RC17_LAYOUT, reason="newer versions keep draft probabilities by request")
def test_rejection_sampling_with_a_changing_length_is_rejected_where_it_cannot_be_exact(host):
    args = host.build_args(draft_len_schedule=SCHEDULE, use_rejection_sampling=True)
    assert "use_rejection_sampling would be inexact" in host.get_failure_log(args)


@pytest.mark.parametrize("loop", [{}, NO_OVERLAP], ids=["overlap", "no_overlap"])
def test_kv_cache_manager_v2_has_capacity_after_a_rise(host, loop):
    # A rise of 4 exceeds the `max_draft_len - 1` spare tokens that each request has.
    args = host.build_args(draft_len_schedule={4: 4, 16: 0}) | KV_CACHE_V2 | loop
    host.generate(args, [DRAINING_WAVE]).assert_graphs_used()
    if not IS_RC17_LAYOUT:  # 1.3.0rc17 also overflows, but its requests then never return.
        assert "KV overflow" in host.get_failure_log(args, [DRAINING_WAVE], package="tensorrt_llm")


def test_kv_cache_manager_v2_has_capacity_after_a_context_server_with_a_shorter_length(host):
    wave = build_request_batch([40, 60], is_disaggregated=True)
    for request in wave:
        del request["context_tokens"][2:]
    args = host.build_args(draft_len_schedule=SCHEDULE) | DISAGGREGATED | KV_CACHE_V2
    assert {draft_len for _, draft_len in host.generate(args, [wave]).shapes} == {4}


@pytest.mark.parametrize("manager", [{}, KV_CACHE_V2], ids=["v1", "v2"])
def test_any_sequence_of_lengths_stays_within_the_kv_cache_and_max_num_tokens(host, manager):
    cycle_draft_lens(host, [0, 4, 1, 3, 4, 0, 0, 2, 4, 4, 1])
    args = host.build_args(draft_len_schedule={16: 4}) | manager
    args |= {"max_num_tokens": 64, "cuda_graph_config": None}
    run = host.generate(args, [build_request_batch(range(20, 110, 3))])
    assert {draft_len for _, draft_len in run.shapes} == {0, 1, 2, 3, 4}


def test_padding_requests_leave_kv_cache_manager_v2_a_slot_for_every_request(host):
    args = host.build_args(draft_len_schedule="auto") | KV_CACHE_V2
    run = host.generate(args, [DRAINING_WAVE, build_request_batch([40] * 16)])
    host.assert_auto_converged(run)
    assert max(run.shapes)[0] == 16


def test_max_concurrency_works_on_a_model_that_has_defaults(host):
    host.set_toy(model_defaults={"enable_iter_perf_stats": False})
    args = host.build_args(max_concurrency=4)
    assert (1, 4) in host.generate(args, [DRAINING_WAVE]).shapes


def test_auto_adds_no_graph_batch_size(host):
    host.set_toy(model_defaults={"enable_iter_perf_stats": False})
    run = host.generate(host.build_args(draft_len_schedule="auto"), [build_request_batch([5])])
    assert {size for size, _ in run.records[0]["graphs"]} == {1, 2, 4, 8, 16}
