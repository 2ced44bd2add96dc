"""The hooks in the executor of one rank."""

import pytest

from tests.integration.trtllm.harness import DRAINING_WAVE, build_request_batch
from trtllm_dyndraft.core.auto.profile import Profile

with_both_loops = pytest.mark.parametrize(
    "loop", [{}, {"disable_overlap_scheduler": True}], ids=["overlap", "no_overlap"]
)


def test_without_speculation_tensorrt_llm_generates_the_reference_tokens(host):
    run = host.generate(host.build_args(None), [DRAINING_WAVE], package="tensorrt_llm")
    assert {draft_len for _, draft_len in run.shapes} == {0}


@with_both_loops
def test_auto_generates_the_reference_tokens_with_queueing_and_chunked_prefill(host, loop):
    wave = build_request_batch(range(20, 230, 7))
    for request in wave[::4]:
        request["prompt"] *= 20
    args = host.build_args(draft_len_schedule="auto") | loop
    args |= {"enable_chunked_prefill": True, "max_num_tokens": 128}
    host.assert_auto_converged(host.generate(args, [wave]))


@with_both_loops
def test_stats_count_neither_padding_nor_finished_requests(host, loop):
    args = host.build_args(draft_len_schedule={2: 4, 6: 2, 16: 1}) | loop
    run = host.generate(args, [DRAINING_WAVE])
    counts = [step["specDecodingStats"] for step in run.stats]
    actual = [
        (step["batchSize"], step["runtimeDraftLen"], c["numDraftTokens"], c["numAcceptedTokens"])
        for step, c in zip(run.stats, counts, strict=True)
    ]
    keys = ("batch_size", "draft_len", "num_drafted", "num_accepted")
    expected = [tuple(map(step.get, keys)) for step in run.steps]
    # With overlap, shutdown may precede the last step, in which every request has finished.
    assert actual in (expected, expected[:-1])
    assert any(0 < drafted < draft_len * (size - 1) for size, draft_len, drafted, _ in actual)
    assert sum(step["numEmittedTokens"] for step in run.stats) == sum(run.wave_tokens)


def test_the_saved_profile_has_the_true_latencies_and_acceptance_and_loads_again(host):
    def build_args(**auto_config):
        return host.build_args(
            max_batch_size=32, draft_len_schedule="auto", auto_config=auto_config
        )

    host.generate(
        build_args(save_profile="p.json"),
        [build_request_batch([200] * 32), build_request_batch([900] * 4)],
    )
    profile = Profile.load(host.directory / "p.json")
    assert profile.acceptance_rates[:3] == pytest.approx([0.6, 0.36, 0.216], abs=0.1)
    for size, draft_len in ((32, 1), (4, 3)):
        expected_ms = host.toy.compute_step_ms(size * (draft_len + 1), draft_len)
        assert profile.step_ms(size, draft_len, 200) == pytest.approx(expected_ms, rel=0.05)

    run = host.generate(build_args(load_profile="p.json"), [build_request_batch([8] * 32)])
    goodputs = host.compute_goodputs(32)
    assert goodputs[run.steps[1]["draft_len"]] > 0.97 * max(goodputs.values())
    other_args = build_args(load_profile="p.json") | {"tensor_parallel_size": 2}
    assert "measure a new profile" in host.get_failure_log(other_args)


def test_max_graphs_limits_the_added_graphs_and_keeps_those_of_tensorrt_llm(host):
    args = host.build_args(
        max_batch_size=32, draft_len_schedule="auto", auto_config={"max_graphs": 12}
    )
    run = host.generate(args | {"max_num_tokens": 200}, [build_request_batch(range(10, 160, 5))])
    host.assert_auto_converged(run)
    graphs = set(map(tuple, run.records[0]["graphs"]))
    upstream_graphs = {(size, 4) for size in (1, 2, 4, 8, 16, 32)}
    assert upstream_graphs < graphs and len(graphs - upstream_graphs) <= 12


@pytest.mark.parametrize("graph_config", [None, {"max_batch_size": 4}])
def test_auto_also_chooses_for_batches_without_a_graph(host, graph_config):
    args = host.build_args(draft_len_schedule="auto") | {"cuda_graph_config": graph_config}
    run = host.generate(args, [build_request_batch([100] * 16)])
    assert all(step["predictedGoodput"] for step in run.stats)
    assert "Auto failed" not in run.log


def test_a_schedule_that_rises_with_the_batch_size_uses_its_graphs(host):
    run = host.generate(host.build_args(draft_len_schedule={2: 4, 4: 1, 16: 3}), [DRAINING_WAVE])
    assert run.shapes >= {(1, 4), (3, 1), (5, 3)}
    run.assert_graphs_used()


@pytest.mark.parametrize(
    ("spec", "mode"),
    [
        ({"max_concurrency": 4}, "static"),
        ({"draft_len_schedule": {4: 4, 16: 0}}, "static"),
        ({"max_concurrency": 4}, "auto"),
    ],
)
def test_length_zero_in_the_users_schedule_applies_with_one_warning(host, spec, mode):
    args = host.build_args(**spec)
    run = host.generate(args, [DRAINING_WAVE], package="tensorrt_llm", TRTLLM_DYNDRAFT=mode)
    assert {draft_len for size, draft_len in run.shapes if size > 4} == {0}
    assert mode == "auto" or {draft_len for size, draft_len in run.shapes if size <= 4} == {4}
    run.assert_graphs_used()
    assert run.log.count("reaches 0 at batch size 5") == 1 and "{4: 4, 16: 1}" in run.log


def test_an_error_in_observe_falls_back_to_the_users_schedule(host):
    host.break_auto("observe", after=5)
    args = host.build_args(draft_len_schedule={4: 4, 16: 2})
    run = host.generate(args, [DRAINING_WAVE], TRTLLM_DYNDRAFT="auto")
    assert all(step["draft_len"] == (4 if step["batch_size"] <= 4 else 2) for step in run.steps[8:])
    assert run.log.count("Auto failed") == 1


def test_auto_accepts_the_deprecated_names_of_tensorrt_llm(host):
    spec = {"decoding_type": "Eagle", "speculative_model_dir": host.model, "max_draft_len": 4}
    args = host.build_args()
    args["speculative_config"] = spec | {"draft_len_schedule": "auto"}
    host.assert_auto_converged(host.generate(args, [DRAINING_WAVE]))


def test_a_fixed_length_runs_the_same_steps_as_without_the_extension(host):
    def run_package(package):
        return host.generate(host.build_args(), [DRAINING_WAVE], package=package).records

    assert run_package("trtllm_dyndraft") == run_package("tensorrt_llm")
