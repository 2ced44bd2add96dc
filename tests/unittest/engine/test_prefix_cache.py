"""The prefix cache changes no token and no draft, separates salts, and leaks no page."""

import contextlib
import functools
import math
import random
from itertools import cycle

import pytest
import torch

from tests import tiny_models
from tests.engine_helpers import (
    call_on_engine_thread,
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    start_llm,
    sum_draft_counts,
)
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import DraftTargetDecodingConfig, NGramDecodingConfig, SamplingParams
from trtllm_dyndraft.config.sampling import RequestError
from trtllm_dyndraft.engine.page_pool import PagePool
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.models.draft_head import DraftHead

PAGE_SIZE = 4
PROMPT = generate_toy_text(0, 30)
KV_DRAFTERS = ["eagle3", "mtp", "dspark", "draft model"]


def create_spec_config(trained, drafter):
    if drafter == "draft model":
        return DraftTargetDecodingConfig(speculative_model=trained.target, max_draft_len=4)
    if drafter == "ngram":
        return NGramDecodingConfig(max_draft_len=4)
    return None if drafter == "none" else trained.config(drafter)


@pytest.fixture(scope="module")
def get_llm(trained):
    """A function that returns a shared engine with an empty cache, at draft length 0."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start_engine(drafter, overlap, max_tokens, enable_block_reuse):
            llm = start_llm(
                trained.target,
                create_spec_config(trained, drafter),
                max_batch_size=5,
                max_num_tokens=48,
                disable_overlap_scheduler=not overlap,
                kv_cache_config={
                    "max_tokens": max_tokens,
                    "tokens_per_block": PAGE_SIZE,
                    "enable_block_reuse": enable_block_reuse,
                },
            )
            return stack.enter_context(llm)

        def get_engine(drafter="none", overlap=False, max_tokens=2048, enable_block_reuse=True):
            llm = start_engine(drafter, overlap, max_tokens, enable_block_reuse)
            force_draft_lens(llm, [0])
            return llm

        yield get_engine


def count_cached_tokens(llm, prompt, cache_salt=None):
    return llm.generate(prompt, SamplingParams(max_tokens=1), cache_salt=cache_salt).cached_tokens


def read_cached_kv(llm, token_ids, cache_salt=None):
    """Return the target's and the drafter's KV of the cached prefix of `token_ids`."""

    def read_pages(engine):
        request = Request(SamplingParams(), token_ids, len(token_ids), 0, 0, 0, frozenset())
        request.cache_salt = cache_salt
        pages = engine.scheduler.kv_cache_manager.find_cached_pages(request)
        engine.runner.drafter.flush_pending_states()
        return [cache.tensor[:, pages] for cache in engine.runner.kv_caches]

    return call_on_engine_thread(llm, read_pages)


def run_with_aborts(llm, prompts, params, abort_steps):
    """Run a batch, and abort request i after `abort_steps[i]` iterations."""
    results, abort_steps = [], list(abort_steps)

    def abort_due_requests(stats, _):
        for index, result in enumerate(results if stats else ()):
            abort_steps[index] -= 1
            if not abort_steps[index]:
                result.abort()

    with llm.paused():
        results += map(llm.generate_async, prompts, params)
        llm.add_listener(abort_due_requests)
    for result in results:
        result.result()
    llm.remove_listener(abort_due_requests)
    return results


@pytest.mark.parametrize(
    ("drafter", "overlap"),
    [
        *((drafter, True) for drafter in ("eagle3", "dspark", "draft model", "ngram")),
        *((drafter, False) for drafter in ("mtp", "none")),
    ],
)
def test_soak_under_eviction_preemption_and_aborts(get_llm, drafter, overlap):
    """Tokens equal those without the cache, and each cached page equals a new prefill's."""
    llm, rng = get_llm(drafter, overlap, max_tokens=96), random.Random(f"{drafter} {overlap}")
    uncached_llm, prefill_llm = get_llm(enable_block_reuse=False), get_llm(drafter)
    steps = [0, 0, 0, 4, 1, (3, 6), (4, 12)] if drafter != "none" else [0]
    force_draft_lens(llm, rng.choices(steps, k=50))
    texts, num_checked_pages, num_aborted = [generate_toy_text(i, 60) for i in range(2)], 0, 0
    for _ in range(5):
        prompts = [
            rng.choice(texts[-8:])[: rng.randint(1, 70)] + generate_toy_text(i, rng.randint(0, 5))
            for i in range(6)
        ]
        params = [
            SamplingParams(
                max_tokens=rng.randint(1, 21),
                n=rng.randint(1, 2),
                temperature=rng.randint(0, 1),
                seed=rng.randrange(99),
                max_draft_len=rng.choice([None, None, 0, 1]),
                stop_token_ids=rng.sample(range(tiny_models.VOCAB_SIZE), 3),
            )
            for _ in prompts
        ]
        abort_steps = [rng.choice([math.inf, rng.randint(1, 12)]) for _ in prompts]
        results = run_with_aborts(llm, prompts, params, abort_steps)
        expected_results = uncached_llm.generate(prompts, params, use_tqdm=False)
        for prompt, result, expected in zip(prompts, results, expected_results, strict=True):
            for output, expected_output in zip(result.outputs, expected.outputs, strict=True):
                is_aborted = output.finish_reason == "cancelled"
                num_aborted += is_aborted
                end = output.length if is_aborted else None
                assert output.token_ids == expected_output.token_ids[:end]
                texts.append(prompt + output.token_ids)
            prefill_llm.reset_prefix_cache()
            count_cached_tokens(prefill_llm, texts[-1])
            caches = [read_cached_kv(engine, texts[-1]) for engine in (llm, prefill_llm)]
            for kv, expected_kv in zip(*caches, strict=True):
                torch.testing.assert_close(kv, expected_kv[:, : kv.shape[1]], atol=1e-3, rtol=1e-3)
            num_checked_pages += kv.shape[1]

    count_cached_tokens(llm, [1])
    stats = llm.get_stats()[-1]
    kv_stats = stats["kvCacheStats"]
    assert kv_stats["usedNumBlocks"] == 0
    assert kv_stats["missedBlocks"] > 1.5 * kv_stats["maxNumBlocks"]
    assert min(kv_stats["reusedBlocks"], num_checked_pages) > 50
    assert stats["numPreemptions"] and num_aborted


@pytest.mark.parametrize("first_draft_len", [0, 3])
@pytest.mark.parametrize("drafter", KV_DRAFTERS)
def test_a_hit_keeps_its_acceptance(get_llm, drafter, first_draft_len):
    llm = get_llm(drafter)
    policy = force_draft_lens(llm, [first_draft_len])
    # The pending states of this turn and of the next batch fit in the buffer, so none is flushed
    # for lack of capacity.
    history = PROMPT[:13] + generate_greedy(llm, [PROMPT[:13]], 12)[0].outputs[0].token_ids
    generate_greedy(llm, [[token] for token in range(20)], 1)  # These reuse the slot.
    policy._steps, runs = cycle([3]), []
    for cache_salt in (None, "other"):
        llm.get_stats()
        result = llm.generate(
            [*history, 5, 6], SamplingParams(max_tokens=40), cache_salt=cache_salt
        )
        runs.append((result.cached_tokens, result.outputs, sum_draft_counts(llm.get_stats())))
    (hit_len, *hit), (miss_len, *miss) = runs
    assert (hit_len, miss_len) == (20 if drafter == "draft model" else 24, 0)
    assert hit == miss
    assert hit[1][1] > 5
    # A toy head barely reads its context, so equal acceptance does not imply equal KV.
    hit_kv, miss_kv = (read_cached_kv(llm, history, salt) for salt in (None, "other"))
    torch.testing.assert_close(hit_kv, miss_kv, atol=1e-3, rtol=1e-3)


def test_finished_requests_share_one_draft_prefill_at_length_zero(get_llm, mocker):
    llm, writes = get_llm("eagle3"), mocker.spy(DraftHead, "write_kv")
    for token in range(17):
        assert not writes.called
        count_cached_tokens(llm, [token, token])
    count_cached_tokens(llm, PROMPT)
    assert writes.call_count == 1


def test_samples_and_simultaneous_prompts_share_pages(get_llm):
    llm = get_llm("eagle3", overlap=True)
    params = [SamplingParams(n=n, temperature=1, seed=0, max_tokens=2) for n in (3, 1)]
    results = llm.generate([PROMPT, [*PROMPT[:21], 1, 2]], params, use_tqdm=False)
    first_step = llm.get_stats()[0]
    assert [result.cached_tokens for result in results] == [0, 20]
    assert first_step["numPrefillTokens"] == 29 + 1 + 1 + 2
    assert first_step["kvCacheStats"]["usedNumBlocks"] == 8 + 1 + 1 + 1


def test_a_hit_needs_the_whole_prefix_and_the_next_token(get_llm):
    llm = get_llm()
    count_cached_tokens(llm, PROMPT)
    for index, expected in [(0, 0), (4, 0), (5, 4), (8, 4), (9, 8), (29, 28)]:
        assert count_cached_tokens(llm, [*PROMPT[:index], 127, *PROMPT[index + 1 :]]) == expected
    assert count_cached_tokens(llm, PROMPT[4:]) == 0
    assert [count_cached_tokens(llm, PROMPT[:length]) for length in (1, 8, 9)] == [0, 4, 8]


def test_salts_are_separate(get_llm):
    llm, salts = get_llm(), [None, "", "None", "a", "b", "\ud800"]
    for expected in (0, 28):
        results = llm.generate([PROMPT] * 6, SamplingParams(max_tokens=1), False, cache_salt=salts)
        assert [result.cached_tokens for result in results] == [expected] * 6
    with pytest.raises(RequestError, match="cache_salt must be a str, not 7"):
        llm.generate(PROMPT, cache_salt=7)
    with pytest.raises(ValueError, match="got 6 cache_salt for 2 prompts"):
        llm.generate([PROMPT] * 2, cache_salt=salts)


def test_stats_count_reused_and_missed_pages(trained):
    with start_llm(trained.target, kv_cache_config={"tokens_per_block": 10}) as llm:
        assert [count_cached_tokens(llm, PROMPT) for _ in range(2)] == [0, 20]
        kv_stats = llm.get_stats()[-1]["kvCacheStats"]
    assert (kv_stats["reusedBlocks"], kv_stats["missedBlocks"]) == (2, 4)
    assert kv_stats["cacheHitRate"] == 2 / 6


def test_a_reset_a_policy_switch_and_the_option_prevent_hits(get_llm):
    llm, uncached_llm = get_llm("eagle3"), get_llm(enable_block_reuse=False)
    for reset_cache in (llm.reset_prefix_cache, lambda: llm.set_draft_policy(2)):
        count_cached_tokens(llm, PROMPT)
        reset_cache()
        assert [count_cached_tokens(llm, PROMPT) for _ in range(2)] == [0, 28]
    assert [count_cached_tokens(uncached_llm, PROMPT) for _ in range(2)] == [0, 0]


def test_the_pages_of_a_failed_request_are_not_reused(get_llm):
    llm = get_llm("eagle3")
    expected = get_output_tokens(generate_greedy(llm, [PROMPT], 5))
    call_on_engine_thread(llm, lambda e: e.runner.kv_caches[0].tensor[:, 1:].fill_(math.nan))
    assert "NaN" in generate_greedy(llm, [PROMPT], 5)[0].error
    results = generate_greedy(llm, [PROMPT], 5)
    assert (results[0].cached_tokens, get_output_tokens(results)) == (0, expected)


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    pool, prefixes = PagePool(5), [[b"a0", b"a1"], [b"b0", b"b1"]]
    for keys in prefixes:
        pool.cache_pages([pool.allocate_page() for _ in keys], keys)
    pool.release_pages([1, 2])
    pool.release_pages([3, 4])
    pool.reclaim_pages()
    pool.acquire_pages(pool.find_pages([b"a0"]))
    pool.release_pages([1])
    pool.reclaim_pages()
    assert [pool.allocate_page() for _ in range(6)] == [5, 2, 4, 3, 1, None]
    assert not any(map(pool.find_pages, prefixes))
