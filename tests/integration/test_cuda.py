"""On a GPU: graphs agree with eager steps and with the CPU, and serving never compiles or syncs."""

import contextlib

import pytest
import torch

from tests import tiny_models
from tests.engine_helpers import force_draft_lens, get_output_tokens, start_llm, sum_draft_counts
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import (
    DraftTargetDecodingConfig,
    NGramDecodingConfig,
    SamplingParams,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPTS = [generate_toy_text(length, length) for length in (1, 7, 90, 33, 12, 5, 64)]
GREEDY = [SamplingParams(max_tokens=count) for count in (90, 20, 70, 8, 120, 45, 30)]
MIXED = [
    params.model_copy(update={"temperature": 0.8 * (i % 2), "top_p": 0.9, "seed": i, "logprobs": 2})
    for i, params in enumerate(GREEDY)
]
BF16_MARGIN = 0.25  # Logits here reach 16, where bfloat16 has steps of 1/8.


def start_cuda_llm(target, spec, **options):
    defaults = {"device": "cuda", "max_batch_size": 8, "kv_cache_config": {"max_tokens": 4096}}
    return start_llm(target, spec, **defaults | options)


def assert_near_top_logit(target, prompts, results, margin):
    """Assert that each output token is within `margin` of the float32 reference's top logit."""
    reference = tiny_models.load_reference(target)
    for prompt, tokens in zip(prompts, get_output_tokens(results), strict=True):
        logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < margin


@contextlib.contextmanager
def forbid_compilation_and_sync():
    import triton

    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **call: compiled.append(call["repr"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
        triton.knobs.runtime.jit_post_compile_hook = None
    assert not compiled


@pytest.mark.parametrize("drafter", ["eagle3", "mtp", "model", "ngram"])
@pytest.mark.parametrize("schedule", [{2: 4, 4: 2, 5: 1}, "auto"])
def test_graphs_give_the_tokens_of_the_cpu(trained, drafter, schedule):
    target = trained.target
    shared = {"max_draft_len": 4, "draft_len_schedule": schedule}
    spec = {
        "eagle3": trained.config("eagle3", **shared),
        "mtp": trained.config("mtp", **shared),
        "model": DraftTargetDecodingConfig(speculative_model=target, **shared),
        "ngram": NGramDecodingConfig(**shared),
    }[drafter]
    with start_cuda_llm(target, None, device="cpu") as llm:
        expected = [llm.generate(PROMPTS, params, use_tqdm=False) for params in (GREEDY, MIXED)]
    with start_cuda_llm(target, spec) as llm, forbid_compilation_and_sync():
        actual = [llm.generate(PROMPTS, params, use_tqdm=False) for params in (GREEDY, MIXED)]
        stats = llm.get_stats()
    assert list(map(get_output_tokens, actual)) == list(map(get_output_tokens, expected))
    for actual_result, expected_result in zip(actual[1], expected[1], strict=True):
        for step, other in zip(
            actual_result.outputs[0].logprobs, expected_result.outputs[0].logprobs, strict=True
        ):
            assert all(abs(step[token].logprob - other[token].logprob) < 1e-3 for token in other)
    assert all(entry["usedCudaGraph"] for entry in stats if not entry["numPrefillTokens"])
    assert sum_draft_counts(stats)[1] > 0


def test_graphs_match_eager_acceptance_while_the_draft_length_changes(trained):
    spec, totals = trained.config(), []
    for options in ({"device": "cpu"}, {"cuda_graph_config": None}, {}):
        with start_cuda_llm(trained.target, spec, disable_overlap_scheduler=True, **options) as llm:
            force_draft_lens(llm, [4, 4, 2, 2, 0, 0, 2, 2])
            tokens = get_output_tokens(llm.generate(PROMPTS, GREEDY, use_tqdm=False))
            totals.append((tokens, sum_draft_counts(llm.get_stats())))
    assert totals[0] == totals[1] == totals[2]
    assert totals[0][1][1] > 50


def test_in_bfloat16_every_token_is_near_the_top_of_the_reference(trained):
    spec = trained.config(draft_len_schedule="auto")
    with start_cuda_llm(trained.target, spec, dtype="bfloat16") as llm:
        with forbid_compilation_and_sync():
            llm.generate(PROMPTS, MIXED, use_tqdm=False)
        force_draft_lens(llm, [(4, 9), 0, 3, (2, 30)])
        results = llm.generate(PROMPTS, GREEDY, use_tqdm=False)
        assert sum_draft_counts(llm.get_stats())[1] > 50
    assert_near_top_logit(trained.target, PROMPTS, results, BF16_MARGIN)
