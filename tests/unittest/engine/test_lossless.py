"""Greedy output equals that of transformers, for every drafter and draft length."""

import contextlib
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny_models
from tests.aligned_models import write_aligned_models
from tests.engine_helpers import (
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    start_llm,
    sum_draft_counts,
)
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import (
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
)

load_reference = functools.cache(tiny_models.load_reference)
DRAFTERS = ["eagle3", "mtp", "multi-module mtp", "draft model", "ngram"]
SMALL_LIMITS = {
    "max_num_tokens": 40,
    "max_batch_size": 5,
    "kv_cache_config": {"max_tokens": 96, "tokens_per_block": 4},
}

lengths = st.integers(0, 4)
budgets = st.tuples(st.integers(1, 4), st.floats(1, 40))
scripts = st.lists(lengths | budgets, min_size=1, max_size=8)
workloads = st.lists(st.tuples(st.integers(1, 56), st.integers(1, 40)), min_size=1, max_size=7)


def assert_greedy(target, prompts, results):
    """Check each output against the argmax of one teacher-forced forward pass."""
    for prompt, tokens in zip(prompts, get_output_tokens(results), strict=True):
        with torch.no_grad():
            logits = load_reference(target)(torch.tensor([prompt + tokens[:-1]])).logits[0]
        assert tokens == logits[len(prompt) - 1 :].argmax(1).tolist()


@pytest.fixture(scope="module")
def get_engine(trained, tmp_path_factory):
    multi_module = write_aligned_models(tmp_path_factory.mktemp("multi_module"), num_modules=4)
    drafters = {
        "eagle3": (trained.target, trained.config("eagle3")),
        "mtp": (trained.target, trained.config("mtp")),
        "multi-module mtp": (multi_module[0], MTPDecodingConfig(speculative_model=multi_module[1])),
        "draft model": (
            trained.target,
            DraftTargetDecodingConfig(speculative_model=trained.target, max_draft_len=4),
        ),
        "ngram": (trained.target, NGramDecodingConfig(max_draft_len=4)),
    }
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start_engine(drafter, overlap):
            target, spec = drafters[drafter]
            llm = start_llm(target, spec, disable_overlap_scheduler=not overlap, **SMALL_LIMITS)
            return target, stack.enter_context(llm)

        yield start_engine


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafter", DRAFTERS)
@settings(max_examples=12)
@given(script=scripts, workload=workloads, per_request=st.booleans())
def test_any_sequence_of_lengths_is_lossless(
    get_engine, drafter, overlap, script, workload, per_request
):
    target, llm = get_engine(drafter, overlap)
    prompts = [generate_toy_text(seed, length) for seed, (length, _) in enumerate(workload)]
    force_draft_lens(llm, script, per_request=per_request)
    results = generate_greedy(llm, prompts, [count for _, count in workload])
    assert [len(tokens) for tokens in get_output_tokens(results)] == [
        count for _, count in workload
    ]
    assert_greedy(target, prompts, results)
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_preemption_preserves_tokens_and_acceptance(get_engine, drafter, overlap):
    target, llm = get_engine(drafter, overlap)
    prompts = [generate_toy_text(seed, 24) for seed in range(5)]
    force_draft_lens(llm, [3])
    results, stats = generate_greedy(llm, prompts, 70), llm.get_stats()
    assert stats[-1]["numPreemptions"] > stats[0]["numPreemptions"]
    assert_greedy(target, prompts, results)
    alone = [
        generate_greedy(llm, [prompt], 70)[0].avg_decoded_tokens_per_iter for prompt in prompts
    ]
    assert sum(alone) > 1.15 * len(alone)
    assert sum(result.avg_decoded_tokens_per_iter for result in results) > 0.9 * sum(alone)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_each_family_is_lossless_under_a_schedule_and_under_auto(tmp_path, family):
    target = tiny_models.write_target(tmp_path / "target", family)
    head = tiny_models.write_eagle3_head(tmp_path / "head", target)
    spec = Eagle3DecodingConfig(
        speculative_model=head, max_draft_len=4, draft_len_schedule={1: 4, 2: 2, 4: 1}
    )
    prompts = [generate_toy_text(seed, 3 + 9 * seed) for seed in range(6)]
    with start_llm(target, spec, disable_overlap_scheduler=False, **SMALL_LIMITS) as llm:
        assert_greedy(target, prompts, generate_greedy(llm, prompts, [30, 9, 20, 5, 14, 25]))
        llm.set_draft_policy("auto")
        assert_greedy(target, prompts, generate_greedy(llm, prompts, 16))


def test_a_chain_longer_than_two_mask_words_is_verified_whole(trained):
    spec = DraftTargetDecodingConfig(speculative_model=trained.target, max_draft_len=70)
    with start_llm(trained.target, spec) as llm:
        prompts = [generate_toy_text(0, 5), generate_toy_text(1, 30)]
        assert_greedy(trained.target, prompts, generate_greedy(llm, prompts, 1 + 2 * 71))
        assert sum_draft_counts(llm.get_stats()) == (280, 280)


def test_a_request_may_fill_the_whole_context(trained):
    with start_llm(trained.target, trained.config(), max_seq_len=48) as llm:
        force_draft_lens(llm, [4, (4, 64)])
        prompts = [generate_toy_text(0, 8), generate_toy_text(1, 47)]
        results = generate_greedy(llm, prompts, [40, 1])
    assert [len(tokens) for tokens in get_output_tokens(results)] == [40, 1]
    assert_greedy(trained.target, prompts, results)
