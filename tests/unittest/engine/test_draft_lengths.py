"""Changing the draft length: the forward passes that run, graph padding, and drafter state."""

import pytest
import torch

from tests.engine_helpers import (
    ScriptedPolicy,
    call_on_engine_thread,
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    start_llm,
    sum_draft_counts,
)
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import DraftTargetDecodingConfig, SamplingParams
from trtllm_dyndraft.engine.cuda_graphs import PrefillCUDAGraphRunner
from trtllm_dyndraft.engine.model_runner import ModelRunner
from trtllm_dyndraft.models.draft_head import DraftHead
from trtllm_dyndraft.spec.draft_tree import ChainDraft


@pytest.fixture
def draft_logits(monkeypatch):
    """The draft logits of every step, keyed by the request's (max_draft_len, num_past)."""
    recorded, build_tree = {}, ChainDraft.build_tree

    def record_and_build_tree(draft):
        requests = draft.requests
        for index in (
            (requests.max_depth >= draft.draft_len).nonzero()[:, 0] if draft.logits else ()
        ):
            key = int(requests.max_draft_tokens[index]), int(requests.num_past[index])
            recorded[key] = torch.stack([logits[index] for logits in draft.logits])
        return build_tree(draft)

    monkeypatch.setattr(ChainDraft, "build_tree", record_and_build_tree)
    return recorded


def create_spec_config(trained, kind, **settings):
    if kind == "model":
        return DraftTargetDecodingConfig(
            speculative_model=trained.target, max_draft_len=3, **settings
        )
    return trained.config(kind, 3, **settings)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("max_num_tokens", [32, 4096], ids=["buffer fills", "buffer suffices"])
@pytest.mark.parametrize("kind", ["eagle3", "mtp", "model"])
def test_draft_logits_after_length_zero_equal_those_of_continuous_drafting(
    trained, draft_logits, kind, max_num_tokens, overlap
):
    # A per-request max_draft_len above the engine's only identifies the request in `draft_logits`.
    first, late = (
        (generate_toy_text(max_len, 40), SamplingParams(max_tokens=120, max_draft_len=max_len))
        for max_len in (8, 9)
    )
    options = {"max_num_tokens": max_num_tokens, "disable_overlap_scheduler": not overlap}
    with start_llm(
        trained.target, create_spec_config(trained, kind, draft_len_schedule={2: 3}), **options
    ) as llm:
        others = []

        def add_requests_at_step_ten(stats, _):
            if stats and stats["iter"] == 10:
                with llm.paused():
                    for seed in range(4):
                        others.append(
                            llm.generate_async(
                                generate_toy_text(seed, 6), SamplingParams(max_tokens=30)
                            )
                        )
                    others.append(llm.generate_async(*late))

        llm.add_listener(add_requests_at_step_ten)
        results = [llm.generate(*first), others[-1].result()]
        lengths = [entry["runtimeDraftLen"] for entry in llm.get_stats()]
        assert lengths[0] == lengths[-1] == 3
        assert lengths.count(0) >= 30
        switched = dict(draft_logits)

        draft_logits.clear()
        llm.set_draft_policy(3)
        always_on = [llm.generate(*request) for request in (first, late)]
    assert get_output_tokens(results) == get_output_tokens(always_on)
    for max_len in (8, 9):
        resumed = [
            key
            for key in switched.keys() & draft_logits.keys()
            if key[0] == max_len and key[1] > 100
        ]
        if kind == "model":  # The target drafts for itself, so its steps need never realign.
            text = (first, late)[max_len - 8][0] + get_output_tokens(results)[max_len - 8]
            after = [
                (position, logits)
                for (request_max_len, position), logits in switched.items()
                if request_max_len == max_len and position > 100
            ]
            assert after
            assert all(
                logits.argmax(1).tolist() == text[position + 1 : position + 4]
                for position, logits in after
            )
            continue
        assert resumed
        for key in resumed:
            torch.testing.assert_close(switched[key], draft_logits[key], atol=1e-3, rtol=1e-3)


def test_length_zero_runs_no_draft_pass_and_defers_to_one_draft_prefill(trained, mocker):
    passes = mocker.spy(DraftHead, "forward")
    writes = mocker.spy(DraftHead, "write_kv")
    with start_llm(trained.target, trained.config(max_draft_len=3)) as llm:
        counts = []
        llm.add_listener(lambda *_: counts.append((passes.call_count, writes.call_count)))
        force_draft_lens(llm, [0] * 100 + [3] * 100)
        generate_greedy(llm, [generate_toy_text(0, 10), generate_toy_text(1, 20)], 160)
        stats = llm.get_stats()
    assert counts[99] == (0, 0)
    assert counts[100][0] == 3
    assert len(writes.call_args_list[0].args[1]) == (9 + 100) + (19 + 100)
    assert sum_draft_counts(stats[:100]) == (0, 0)
    drafted, accepted = sum_draft_counts(stats[100:])
    assert 0.2 * drafted < accepted < drafted


def test_a_step_runs_as_many_passes_as_its_length(trained, mocker):
    passes = mocker.spy(DraftHead, "forward")
    with start_llm(trained.target, trained.config(max_draft_len=7)) as llm:
        counts = [0]
        llm.add_listener(lambda *_: counts.append(passes.call_count))
        force_draft_lens(llm, [0, *[7, 2, 0, 1] * 99])
        generate_greedy(llm, [generate_toy_text(0, 10), generate_toy_text(1, 10)], 200)
        stats = llm.get_stats()[:13]
    assert torch.tensor(counts[:14]).diff().tolist() == [0, *[7, 2, 0, 1] * 3]
    assert [entry["specDecodingStats"]["numDraftTokens"] for entry in stats] == [
        0,
        *[14, 4, 0, 2] * 3,
    ]


@pytest.fixture
def emulated_graphs(monkeypatch):
    """Make a CPU engine select graphs, and run their padded shapes eagerly."""
    monkeypatch.setattr(ModelRunner, "supports_cuda_graphs", True)


def test_the_longest_length_fits_a_full_batch(trained, emulated_graphs):
    prompts = [generate_toy_text(seed, 4) for seed in range(32)]
    with start_llm(trained.target, trained.config(max_draft_len=7), max_batch_size=32) as llm:
        force_draft_lens(llm, [3, 1, 7])
        results, step = generate_greedy(llm, prompts, 20), llm.get_stats()[2]
        llm.set_draft_policy(0)
        assert get_output_tokens(results) == get_output_tokens(generate_greedy(llm, prompts, 20))
    assert step["usedCudaGraph"]
    assert step["specDecodingStats"]["numDraftTokens"] == 32 * 7


def test_padding_keeps_a_batch_in_its_tier_and_is_never_counted(trained, emulated_graphs):
    schedule, prompts = {3: 4, 6: 2, 11: 1}, [generate_toy_text(seed, 5) for seed in range(13)]
    counts, spec = (
        [8 + 9 * index for index in range(13)],
        trained.config(draft_len_schedule=schedule),
    )
    runs = []
    for graphs in ({"enable_padding": False}, None):
        with start_llm(trained.target, spec, max_batch_size=16, cuda_graph_config=graphs) as llm:
            runs.append((get_output_tokens(generate_greedy(llm, prompts, counts)), llm.get_stats()))
    (tokens, stats), (eager_tokens, eager_stats) = runs
    assert tokens == eager_tokens
    assert all(entry["usedCudaGraph"] for entry in stats[1:])
    assert [s["specDecodingStats"] for s in stats] == [s["specDecodingStats"] for s in eager_stats]
    tiers = {(entry["batchSize"], entry["runtimeDraftLen"]) for entry in stats}
    assert {length for _, length in tiers} == {0, 1, 2, 4}
    assert all(k == (4 if n <= 3 else 2 if n <= 6 else 1 if n <= 11 else 0) for n, k in tiers)


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_prefill_graphs_give_the_tokens_and_acceptance_of_eager_prefill(
    trained, emulated_graphs, mocker, kind
):
    """Prompts come in chunks, and join requests that verify chains and trees."""
    prompts = [
        generate_toy_text(seed, length) for seed, length in enumerate([3, 150, 1, 40, 9, 100, 70])
    ]
    replay, runs = mocker.spy(PrefillCUDAGraphRunner, "_replay_graph"), []
    for graphs in (None, {}):
        options = {"max_batch_size": 4, "max_num_tokens": 120, "cuda_graph_config": graphs}
        with start_llm(trained.target, trained.config(kind), **options) as llm:
            force_draft_lens(llm, [(4, 9), 3, 0, (2, 5)])
            tokens = get_output_tokens(generate_greedy(llm, prompts, [40, 9, 25, 14, 30, 8, 20]))
            runs.append((tokens, sum_draft_counts(llm.get_stats())))
        assert bool(replay.call_count) == (graphs is not None)
    assert runs[0] == runs[1]
    assert runs[0][1][1] > 20
    assert len({call.args[1] for call in replay.call_args_list}) > 1


def test_max_concurrency_applies_when_the_checkpoint_sets_the_length(trained):
    spec = trained.config("mtp", max_draft_len=None, max_concurrency=2)
    with start_llm(trained.target, spec) as llm:
        generate_greedy(llm, [generate_toy_text(seed, 4) for seed in range(3)], [9, 30, 30])
        steps = {(entry["batchSize"], entry["runtimeDraftLen"]) for entry in llm.get_stats()}
    assert {(3, 0), (2, 1)} <= steps
    assert (3, 1) not in steps


def test_one_token_count_in_three_layouts_writes_only_live_kv(trained, emulated_graphs):
    """Consecutive steps have 24 requests of 1 token, 4 of 6, and a ragged budget of 24."""
    prompts = [generate_toy_text(seed, 3) for seed in range(24)]
    counts = [3] * 19 + [9] + [40] * 4
    with start_llm(trained.target, trained.config(max_draft_len=5), max_batch_size=24) as llm:
        llm.set_draft_policy(0)
        expected = get_output_tokens(generate_greedy(llm, prompts, counts))
        policy = force_draft_lens(llm, [0, 0, 0, (5, 4.8), (5, 4.8), 5, 0, 5])
        assert get_output_tokens(generate_greedy(llm, prompts, counts)) == expected
        null_pages = call_on_engine_thread(
            llm, lambda engine: [cache.tensor[:, 0] for cache in engine.runner.kv_caches]
        )
    assert not any(page.any() for page in null_pages)
    ragged = policy.outcomes[3].num_drafted
    assert ragged.sum() + len(ragged) == 24
    assert len(set(ragged)) > 1


def test_warm_up_leaves_no_state_behind(trained, emulated_graphs):
    def run_new_engine(schedule):
        spec = trained.config(draft_len_schedule=schedule)
        with start_llm(trained.target, spec, max_batch_size=4) as llm:
            assert llm.get_stats() == []
            llm.set_draft_policy(ScriptedPolicy([(3, 6), 0, 4]))
            results = generate_greedy(llm, [generate_toy_text(0, 9), generate_toy_text(1, 3)], 40)
            return get_output_tokens(results), [
                entry["specDecodingStats"] for entry in llm.get_stats()
            ]

    assert run_new_engine("auto") == run_new_engine(None)


def test_max_draft_len_applies_per_request(trained):
    prompts, max_lens = [generate_toy_text(seed, 12) for seed in range(4)], [0, 1, 3, None]
    params = [SamplingParams(max_tokens=90, max_draft_len=max_len) for max_len in max_lens]
    with start_llm(trained.target, trained.config()) as llm:
        for step in (4, (4, 30)):
            policy = force_draft_lens(llm, [step])
            results = llm.generate(prompts, params, use_tqdm=False)
            assert policy.outcomes[1].num_drafted[:2].tolist() == [1, 3]
            assert results[0].avg_decoded_tokens_per_iter == 1
            assert 1 < results[1].avg_decoded_tokens_per_iter <= 2
        force_draft_lens(llm, [4])
        together = llm.generate(prompts, params, use_tqdm=False)[3]
        alone = llm.generate(prompts[3], params[3])
    assert together.avg_decoded_tokens_per_iter == alone.avg_decoded_tokens_per_iter


def test_a_key_above_the_largest_batch_gets_a_warning(trained, caplog):
    with start_llm(
        trained.target, trained.config(draft_len_schedule={2: 4, 64: 1}), max_batch_size=8
    ):
        assert "key 64" in caplog.text
