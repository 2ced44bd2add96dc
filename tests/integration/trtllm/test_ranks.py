"""Ranks as processes. The simulation raises where ranks that disagree would deadlock."""

from tests.integration.trtllm.harness import build_request_batch
from trtllm_dyndraft.core.broadcast import BROADCAST_INTERVAL

TENSOR_PARALLEL = {"tensor_parallel_size": 2}
ATTENTION_DP = TENSOR_PARALLEL | {"enable_attention_dp": True}
SCHEDULE = {4: 4, 8: 2, 64: 1}
# Batches of 2 and 40. Rank 0 becomes idle in the first wave, and rank 1 in the second.
WAVES = [
    build_request_batch([40] * 2, rank=0) + build_request_batch([160] * 40, rank=1),
    build_request_batch([420] * 2, rank=0) + build_request_batch([20] * 40, rank=1),
]


def test_without_the_extension_the_ranks_disagree(host):
    args = host.build_args(max_batch_size=64, draft_len_schedule=SCHEDULE) | ATTENTION_DP
    log = host.get_failure_log(args, WAVES, package="tensorrt_llm")
    assert "the ranks are in different collectives" in log


def test_a_schedule_follows_the_largest_batch_while_a_rank_is_idle(host):
    args = host.build_args(max_batch_size=64, draft_len_schedule=SCHEDULE) | ATTENTION_DP
    # The last waves arrive between two broadcasts, at a length chosen for another batch size.
    waves = [*WAVES, *(build_request_batch([6] * size, rank=1) for size in (30, 1, 1, 30, 1, 30))]
    run = host.generate(args, waves, FAKE_TRTLLM_LAYOUT="decoder_graphs")
    run.assert_graphs_used()
    large = [step["runtimeDraftLen"] for step in run.stats if step["batchSize"] == 40]
    assert sum(draft_len != 1 for draft_len in large) < 2 * BROADCAST_INTERVAL < len(large)
    small = [step["runtimeDraftLen"] for step in run.stats if step["batchSize"] == 2]
    assert small.count(4) > len(small) / 2 and small.count(1) > BROADCAST_INTERVAL


def test_auto_learns_from_both_ranks_while_one_is_idle(host):
    spec = {"draft_len_schedule": "auto", "auto_config": {"min_draft_len": 1}}
    run = host.generate(host.build_args(max_batch_size=64, **spec) | ATTENTION_DP, WAVES)
    run.assert_graphs_used()
    steps = [record["steps"] for record in run.records]
    for idle_rank, busy_rank, size in ((0, 1, 40), (1, 0, 2)):
        draft_lens = [
            step["draft_len"]
            for step, other in zip(steps[busy_rank], steps[idle_rank], strict=True)
            if (step["batch_size"], other["batch_size"]) == (size, 0)
        ]
        late_lens, goodputs = draft_lens[len(draft_lens) // 2 :], host.compute_goodputs(size)
        assert sum(map(goodputs.get, late_lens)) / len(late_lens) > 0.97 * max(goodputs.values())
    assert run.records[0]["num_extension_calls"] < len(run.steps) / 3


def test_when_auto_fails_every_rank_falls_back_and_no_request_is_lost(host):
    host.break_auto("choose", after=60)
    args = host.build_args(max_batch_size=64, draft_len_schedule="auto") | TENSOR_PARALLEL
    run = host.generate(args, [build_request_batch([240] * 40)])
    run.assert_graphs_used()
    draft_lens = [step["draft_len"] for step in run.steps]
    assert set(draft_lens[:60]) != {4} and set(draft_lens[60 + BROADCAST_INTERVAL :]) == {4}
    assert run.log.count("Auto failed") == 1
