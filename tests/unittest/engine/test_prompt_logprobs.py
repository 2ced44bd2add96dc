"""Prompt logprobs equal those of transformers, in TensorRT-LLM's layout."""

import pytest
import torch

from tests import tiny_models
from tests.engine_helpers import call_on_engine_thread, force_draft_lens, start_llm
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import SamplingParams
from trtllm_dyndraft.config.sampling import RequestError
from trtllm_dyndraft.engine.model_runner import ModelRunner


@pytest.fixture(scope="module")
def reference(trained):
    return tiny_models.load_reference(trained.target).requires_grad_(False)


def assert_prompt_logprobs(reference, result):
    prompt, top_n = result.prompt_token_ids, result.sampling_params.prompt_logprobs
    rows = reference(torch.tensor([prompt])).logits[0].log_softmax(1)
    for output in result.outputs:
        if top_n is None:
            assert output.prompt_logprobs == []
            continue
        tokens = prompt[1:] + output.token_ids[:1]
        for entry, token, row in zip(output.prompt_logprobs, tokens, rows, strict=True):
            assert entry.keys() == {token, *row.topk(top_n).indices.tolist()}
            for token_id, (logprob, rank) in entry.items():
                assert logprob == pytest.approx(row[token_id].item(), abs=2e-4)
                assert (row > logprob + 4e-4).sum() < rank <= (row > logprob - 4e-4).sum()


@pytest.mark.parametrize(
    ("drafter", "overlap", "has_graphs"),
    [(None, False, False), ("eagle3", True, True), ("mtp", True, False)],
)
def test_logprobs_are_exact_with_chunks_preemption_and_the_cache(
    trained, reference, monkeypatch, drafter, overlap, has_graphs
):
    monkeypatch.setattr(ModelRunner, "supports_cuda_graphs", has_graphs)
    prompts = [generate_toy_text(length % 2, length) for length in (50, 1, 37, 2, 64, 9, 21)]
    params = [
        SamplingParams(prompt_logprobs=top_n, max_tokens=12, n=1 + i % 2, temperature=2, seed=i)
        for i, top_n in enumerate([0, 3, None, 1, 5, 2, 0])
    ]
    with start_llm(
        trained.target,
        drafter and trained.config(drafter),
        max_batch_size=4,
        max_num_tokens=24,
        disable_overlap_scheduler=not overlap,
        kv_cache_config={"max_tokens": 80, "tokens_per_block": 4},
    ) as llm:
        force_draft_lens(llm, [0, 3, (4, 5)] if drafter else [0])
        results = [r for _ in range(2) for r in llm.generate(prompts, params, use_tqdm=False)]
        assert llm.get_stats()[-1]["numPreemptions"]
    for result in results:
        assert_prompt_logprobs(reference, result)


@pytest.mark.parametrize(("num_steps", "num_reused_pages"), [(1, 8), (3, 14)])
def test_a_preempted_prefill_resumes_after_its_scored_pages(
    trained, reference, num_steps, num_reused_pages
):
    options = {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": 4}}
    with start_llm(trained.target, disable_overlap_scheduler=False, **options) as llm:

        def preempt_request(stats, _):
            if stats["iter"] == num_steps:
                call_on_engine_thread(llm, lambda e: e.scheduler._preempt_newest_request())

        llm.add_listener(preempt_request)
        params = SamplingParams(prompt_logprobs=1, max_tokens=3)
        assert_prompt_logprobs(reference, llm.generate(generate_toy_text(0, 60), params))
        kv_stats = llm.get_stats()[-1]["kvCacheStats"]
    assert kv_stats["reusedBlocks"] == num_reused_pages  # The step in flight also counts.


def test_a_long_prompt_is_scored_in_slices_before_the_first_update(trained, reference, mocker):
    params = SamplingParams(prompt_logprobs=2, max_tokens=4)
    with start_llm(trained.target) as llm:
        lm_head = mocker.spy(type(llm.target_model.lm_head), "__call__")
        first_update, *_ = llm.generate_async(generate_toy_text(0, 300), params, streaming=True)
        calls = [c for c in lm_head.call_args_list if c.args[0] is llm.target_model.lm_head]
        with pytest.raises(RequestError, match=r"prompt_logprobs=21 .* at most 20"):
            llm.generate([1], SamplingParams(prompt_logprobs=21))
    assert max(len(call.args[1]) for call in calls) == 128
    assert_prompt_logprobs(reference, first_update)
