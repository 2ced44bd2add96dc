"""DFlash, DFlash 2 and DSpark in the engine: the drafts, the output and the acceptance."""

import json
import logging
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.engine_helpers import (
    call_on_engine_thread,
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    start_llm,
    sum_draft_counts,
)
from tests.tiny_models import write_block_head
from tests.trained_models import generate_toy_text
from tests.unittest.models import harness
from tests.unittest.models.record_block_heads import get_sliding_layer
from trtllm_dyndraft import DFlashDecodingConfig, DSparkDecodingConfig, SamplingParams
from trtllm_dyndraft.core.shapes import BudgetOptions
from trtllm_dyndraft.engine.warmup import run_warmup
from trtllm_dyndraft.spec.draft_tree import Draft
from trtllm_dyndraft.spec.drafters.block_parallel import BlockParallelDrafter
from trtllm_dyndraft.trtllm.translate import translate_args
from trtllm_dyndraft.tune.export import convert_to_vllm

PROMPTS = [generate_toy_text(seed, 10) for seed in range(8)]
SMALL_LIMITS = {
    "max_num_tokens": 40,
    "max_batch_size": 4,
    "kv_cache_config": {"max_tokens": 72, "tokens_per_block": 4},
}


def measure_acceptance_length(llm, step, **settings):
    policy = force_draft_lens(llm, [step], suffix_match=False)
    generate_greedy(llm, PROMPTS, 24, **settings)
    return 1 + np.concatenate([outcome.num_accepted for outcome in policy.outcomes]).mean()


@pytest.fixture
def recorded_drafts(monkeypatch):
    """For each request and step: its tokens, and the parent tokens and logits of each level."""
    records, frontiers = [], defaultdict(list)
    add_level, propose_draft = Draft.add_level, BlockParallelDrafter.propose_draft

    def record_level(draft, *args):
        frontiers[draft].append(draft.frontier.view(len(draft.requests), -1))
        add_level(draft, *args)

    def record_draft(drafter, requests, *args):
        draft = propose_draft(drafter, requests, *args)
        parents = torch.stack(frontiers.pop(draft), dim=1)
        logits = torch.stack([x.unflatten(0, (len(requests), -1)) for x in draft.logits], dim=1)
        for index in (requests.max_depth > 0).nonzero()[:, 0]:
            tokens = drafter._table.tokens[requests.slots[index], : requests.num_past[index] + 1]
            records.append((tokens.long(), parents[index], logits[index]))
        return draft

    monkeypatch.setattr(Draft, "add_level", record_level)
    monkeypatch.setattr(BlockParallelDrafter, "propose_draft", record_draft)
    return records


@pytest.mark.parametrize(("kind", "overlap"), [("dflash", 0), ("dspark", 1), ("dflash2", 1)])
def test_drafts_and_output_survive_length_changes_trees_and_preemption(
    trained, tmp_path, recorded_drafts, kind, overlap
):
    if kind == "dflash2":
        directory = write_block_head(
            tmp_path, trained.target, "DFlash2DraftModel", layer=get_sliding_layer(9)
        )
    else:
        directory = getattr(trained, kind)
    spec = DFlashDecodingConfig(speculative_model=directory, max_draft_len=4)
    prompts = [generate_toy_text(seed, length) for seed, length in enumerate([1, 45, 13, 22])]
    prompts.append(prompts[1][:30])  # a prefix that may still be cached
    with start_llm(trained.target) as llm:
        expected = get_output_tokens(generate_greedy(llm, prompts, 24))
    limits = SMALL_LIMITS | {"disable_overlap_scheduler": not overlap}
    with start_llm(trained.target, spec, **limits) as llm:
        force_draft_lens(llm, [4, 0, 0, (4, 24), 1, (2, 3), 0, (3, 40), 2])
        assert get_output_tokens(generate_greedy(llm, prompts, 24)) == expected
        stats = llm.get_stats()
    assert stats[-1]["numPreemptions"] > 0 and sum_draft_counts(stats)[1] > 3
    assert max(parents.shape[1] for _, parents, _ in recorded_drafts) > 1

    target = harness.load_target(trained.target)
    head = harness.load_dflash(directory, target)
    for tokens, parents, logits in recorded_drafts[::2]:
        score_level = harness.run_block(head, target, tokens, len(tokens) - 1, len(parents))
        rows = [  # Each parent is scored alone.
            score_level(depth, parent.view(1, 1))[0, 0]
            for depth, level in enumerate(parents)
            for parent in level
        ]
        torch.testing.assert_close(logits.flatten(0, 1), torch.stack(rows), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "min_length"), [("dflash", 1.05), ("dspark", 1.6)])
def test_a_tree_is_accepted_further_than_a_chain(trained, kind, min_length):
    with start_llm(trained.target, trained.config(kind, 7)) as llm:
        chain = measure_acceptance_length(llm, 7, temperature=1, seed=0)
        tree = measure_acceptance_length(llm, (7, 64), temperature=1, seed=0)
    assert min_length < chain < tree / 1.15


@pytest.mark.parametrize("method", ["standard", "block"])
def test_rejection_sampling_keeps_the_targets_distribution(trained, method):
    """The second token is the first that is drafted. Its expected distribution is exact."""
    spec, prompt = trained.config("dspark", 3, rejection_sample_method=method), PROMPTS[0][:4]
    params = [SamplingParams(max_tokens=4, temperature=1.5, seed=seed) for seed in range(500)]
    with start_llm(trained.target, spec) as llm:
        results = llm.generate([prompt] * len(params), params, use_tqdm=False)
        assert sum_draft_counts(llm.get_stats())[1] > 100
    target, tokens = harness.load_target(trained.target), torch.tensor(get_output_tokens(results))
    expected = torch.zeros(target.config.vocab_size)
    for first, count in zip(*tokens[:, 0].unique(return_counts=True), strict=True):
        logits = harness.compute_logits(target, torch.tensor([*prompt, first]))[-1]
        expected += count * (logits / 1.5).softmax(-1)
    errors = (tokens[:, 1].bincount(minlength=len(expected)) - expected) / (expected + 1).sqrt()
    assert errors.abs().max() < 4


def test_synthetic_acceptance_follows_its_rates_with_dummy_weights(trained):
    rates = [0.74, 0.54, 0.4]
    settings = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    with start_llm(
        trained.target, trained.config("dspark", 3, load_format="dummy", **settings)
    ) as llm:
        assert measure_acceptance_length(llm, 3, seed=0) == pytest.approx(1 + sum(rates), abs=0.35)


def test_schedules_auto_and_caps_are_lossless_up_to_the_end_of_the_context(trained, caplog):
    with start_llm(trained.target) as llm:
        expected = get_output_tokens(generate_greedy(llm, PROMPTS[:3], 30))
    spec = trained.config("dspark", 9, draft_len_schedule={1: 9, 2: 2})
    with (
        caplog.at_level(logging.WARNING),
        start_llm(trained.target, spec, max_seq_len=40, max_batch_size=3, max_num_tokens=64) as llm,
    ):
        assert "block_size=7 can draft: using 7" in caplog.text
        budget = BudgetOptions(True, True, 8, 16)
        call_on_engine_thread(llm, lambda engine: run_warmup(engine.runner, budget))
        assert get_output_tokens(generate_greedy(llm, PROMPTS[:3], 30)) == expected
        for cap in (0, 1):
            llm.get_stats()
            results = generate_greedy(llm, PROMPTS[:1], 30, max_draft_len=cap)
            assert get_output_tokens(results) == expected[:1]
            assert max(s["specDecodingStats"]["numDraftTokens"] for s in llm.get_stats()) == cap
        llm.set_draft_policy("auto")
        assert get_output_tokens(generate_greedy(llm, PROMPTS[:3], 30)) == expected


def test_dspark_needs_a_head_only_on_the_embedded_engine(trained):
    spec = DSparkDecodingConfig(max_draft_len=5, markov_head_type="rnn")
    expected = {"decoding_type": "DSpark", "max_draft_len": 5, "markov_head_type": "rnn"}
    assert translate_args({"speculative_config": spec}).args["speculative_config"] == expected
    with pytest.raises(ValueError, match="DSpark decoding needs speculative_model"):
        start_llm(trained.target, spec)


@pytest.mark.parametrize("name", ["DFlash", "DSpark"])
def test_the_vllm_export_names_the_method(name):
    spec = {"decoding_type": name, "speculative_model": "head", "max_draft_len": 5}
    spec["draft_len_schedule"] = {4: 5}
    settings = json.loads(convert_to_vllm({"speculative_config": spec})["speculative-config"])
    assert (settings["method"], settings["model"]) == (name.lower(), "head")
