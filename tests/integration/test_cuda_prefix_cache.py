"""On a GPU: prefix cache hits and prompt logprobs agree with a CPU engine without the cache."""

import pytest
import torch

from tests.engine_helpers import force_draft_lens, start_llm, sum_draft_counts
from tests.integration.test_cuda import forbid_compilation_and_sync, start_cuda_llm
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import DraftTargetDecodingConfig, SamplingParams

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPTS = [generate_toy_text(0, length) for length in (150, 97, 40, 1, 200)]


def get_all_tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


@pytest.mark.parametrize("drafter", ["eagle3", "model"])
def test_hits_keep_the_tokens_and_the_acceptance(trained, drafter):
    spec = trained.config()
    if drafter == "model":
        spec = DraftTargetDecodingConfig(speculative_model=trained.target, max_draft_len=4)
    params = SamplingParams(max_tokens=40, n=2, temperature=0.7, seed=0)
    with start_llm(trained.target, spec, kv_cache_config={"enable_block_reuse": False}) as llm:
        expected = get_all_tokens(llm.generate(PROMPTS, params, use_tqdm=False))
        expected_accepted = sum_draft_counts(llm.get_stats())[1]
    with start_cuda_llm(trained.target, spec) as llm:
        force_draft_lens(llm, [0] + [4] * 999)
        with forbid_compilation_and_sync():
            llm.generate(PROMPTS, SamplingParams(max_tokens=1), use_tqdm=False)
            results = llm.generate(PROMPTS, params, use_tqdm=False)
            accepted = sum_draft_counts(llm.get_stats())[1]
            sharing_results = llm.generate(PROMPTS, params, use_tqdm=False, cache_salt="other")
    assert [result.cached_tokens for result in results] == [128, 96, 32, 0, 192]
    assert get_all_tokens(results) == get_all_tokens(sharing_results) == expected
    assert accepted == pytest.approx(expected_accepted, rel=0.03)


def test_prompt_logprobs_equal_those_of_the_cpu(trained):
    """The first batch fits a prefill graph, and the second runs eagerly."""
    params, runs = SamplingParams(max_tokens=2, prompt_logprobs=2), []
    for device in ("cpu", "cuda"):
        llm = start_cuda_llm(trained.target, trained.config(), device=device)
        with llm, forbid_compilation_and_sync():
            results = [
                r for n in (1, 2) for r in llm.generate(PROMPTS[:4] * n + PROMPTS[4:], params)
            ]
        runs.append([entry for result in results for entry in result.outputs[0].prompt_logprobs])
    for expected, actual in zip(*runs, strict=True):
        token = next(iter(expected))
        assert actual[token].logprob == pytest.approx(expected[token].logprob, abs=1e-3)
