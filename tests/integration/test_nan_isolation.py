"""A NaN affects a request only if plain decoding would compute it too."""

import math

import pytest
import torch
from safetensors.torch import save_file

from tests import tiny_models
from tests.aligned_models import write_aligned_models
from tests.engine_helpers import (
    call_on_engine_thread,
    force_draft_lens,
    get_output_tokens,
    start_llm,
    sum_draft_counts,
)
from trtllm_dyndraft import DraftTargetDecodingConfig, MTPDecodingConfig, SamplingParams

NAN_TOKEN = 99
PROMPTS = [[4, 8, 12, 4], [7, 1], [30, 31, 32], [5] * 9]
CHAINS, TREES = [3, 1, 0, 2, 3], [(3, 9), (2, 2.5), 0, (3, 4), 2]
BAN = {NAN_TOKEN: -math.inf}


def write_nan(directory, name, index):
    tensors = tiny_models.read_tensors(directory)
    tensors[name][index] = math.nan
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A target whose embedding of NAN_TOKEN is NaN, and an MTP head that shares it."""
    target, head = write_aligned_models(tmp_path_factory.mktemp("nan"), tie_word_embeddings=False)
    write_nan(target, "model.embed_tokens.weight", NAN_TOKEN)
    return target, head


def inject_nan_drafts(engine):
    """Replace every odd draft token with NAN_TOKEN. Return the list of replacement counts."""
    sample_drafts, counts = engine.runner.sampler.sample_draft_tokens, []

    def replace_drafts(*args):
        tokens, probs = sample_drafts(*args)
        is_odd = tokens % 2 == 1
        is_replaced = is_odd & (is_odd.cumsum(1) == 1)  # Siblings stay distinct.
        counts.append(int(is_replaced.sum()))
        return tokens.masked_fill(is_replaced, NAN_TOKEN), probs

    engine.runner.sampler.sample_draft_tokens = replace_drafts
    return counts


@pytest.mark.parametrize(
    ("drafter", "method", "steps"),
    [
        ("head", "match", CHAINS),
        ("head", "match", TREES),
        ("head", "standard", TREES),
        ("head", "block", CHAINS),
        ("model", "match", TREES),
        ("model", "standard", CHAINS),
        ("model", "block", TREES),
    ],
    ids=str,
)
def test_a_rejected_nan_draft_token_changes_no_output(checkpoints, drafter, method, steps):
    target, head = checkpoints
    config_class = MTPDecodingConfig if drafter == "head" else DraftTargetDecodingConfig
    spec = config_class(
        speculative_model=head if drafter == "head" else target,
        max_draft_len=3,
        rejection_sample_method=method,
    )
    params = [
        SamplingParams(max_tokens=16, logit_bias=BAN, logprobs=1, temperature=seed % 2, seed=seed)
        for seed in range(len(PROMPTS))
    ]
    with start_llm(target, spec, max_batch_size=3, enable_iter_perf_stats=True) as llm:
        llm.set_draft_policy(0)
        expected = get_output_tokens(llm.generate(PROMPTS, params, use_tqdm=False))
        force_draft_lens(llm, steps)
        replacement_counts = call_on_engine_thread(llm, inject_nan_drafts)
        results = llm.generate(PROMPTS, params, use_tqdm=False)
        stats = llm.get_stats()
        weights = call_on_engine_thread(llm, lambda engine: engine.runner.calibrator.state.weights)

    assert [result.error for result in results] == [None] * len(PROMPTS)
    stride = 1 if method == "match" else 2  # Otherwise only greedy outputs are reproducible.
    assert get_output_tokens(results)[::stride] == expected[::stride]
    assert sum(replacement_counts) > 10 and sum_draft_counts(stats)[1] > 0
    logprobs = [
        logprob.logprob
        for result in results
        for entry in result.outputs[0].logprobs
        for logprob in entry.values()
    ]
    expected_counts = [
        count for s in stats for count in s["specDecodingStats"].get("numExpectedByPosition", ())
    ]
    assert torch.tensor([*logprobs, *expected_counts, *weights.tolist()]).isfinite().all()


def test_nan_in_the_drafter_or_another_request_changes_no_output_or_forecast(tmp_path):
    target, head = write_aligned_models(tmp_path, tie_word_embeddings=False)
    write_nan(target, "model.embed_tokens.weight", NAN_TOKEN)
    write_nan(head, "model.mtp_layers.0.input_proj.weight", 0)
    spec = MTPDecodingConfig(
        speculative_model=head,
        max_draft_len=2,
        draft_len_schedule="auto",
        auto_config={"min_draft_len": 1},
    )
    params = [SamplingParams(max_tokens=12, logit_bias=BAN, temperature=t, seed=0) for t in (0, 1)]
    failing = SamplingParams(logit_bias={NAN_TOKEN: 100})
    with start_llm(target, spec, max_batch_size=2, max_seq_len=32) as llm:
        failed, *results = llm.generate(PROMPTS[:3], [failing, *params], use_tqdm=False)
        goodputs = [g for entry in llm.get_stats() for g in entry["predictedGoodput"].values()]
        llm.set_draft_policy(0)
        assert get_output_tokens(results) == get_output_tokens(
            llm.generate(PROMPTS[1:3], params, use_tqdm=False)
        )

    assert "NaN" in failed.error
    assert [len(tokens) for tokens in get_output_tokens(results)] == [12, 12]
    assert goodputs and all(map(math.isfinite, goodputs))
