"""Token budgets: per-request draft lengths, suffix matches and branches."""

import random

import numpy as np
import pytest
import torch

from tests import tiny_models
from tests.engine_helpers import force_draft_lens, generate_greedy, get_output_tokens, start_llm
from tests.trained_models import generate_toy_text
from trtllm_dyndraft import NGramDecodingConfig, SamplingParams
from trtllm_dyndraft.engine.model_runner import ModelRunner

CHAT_RATES = [0.75, 0.54, 0.38, 0.26]
CHAINS_ONLY = {"branches": False, "suffix_match": False}


def get_acceptance_length(policy):
    return 1 + np.concatenate([outcome.num_accepted for outcome in policy.outcomes]).mean()


def start_synthetic_llm(trained, rates=CHAT_RATES):
    settings = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    return start_llm(trained.target, trained.config(**settings))


def test_each_node_of_a_tree_gets_the_logits_of_its_path_alone(trained, mocker):
    steps, prompt = mocker.spy(ModelRunner, "execute_step"), generate_toy_text(0, 20)
    with start_llm(trained.target, trained.config()) as llm:
        force_draft_lens(llm, [(4, 48)])
        text = prompt + get_output_tokens(generate_greedy(llm, [prompt], 40))[0]
    output = steps.spy_return_list[3]
    tree, reference = output.tree, tiny_models.load_reference(trained.target)
    parents, paths = tree.parents.tolist(), {-1: text[: int(tree.group.num_past)]}
    assert len(set(parents)) < int(tree.group.query_len) == 48
    for node, token in enumerate(tree.tokens.tolist()):
        paths[node] = [*paths[parents[node]], token]
        expected = reference(torch.tensor([paths[node]])).logits[0, -1]
        torch.testing.assert_close(output.logits[node], expected, atol=1e-3, rtol=1e-3)
    assert len(set(map(tuple, paths.values()))) == len(paths)  # No token is verified twice.


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_branches_raise_the_acceptance_length_of_a_trained_head(trained, kind):
    prompts, lengths = [generate_toy_text(seed, 10) for seed in range(8)], []
    with start_llm(trained.target, trained.config(kind)) as llm:
        for step in (4, (4, 32)):
            policy = force_draft_lens(llm, [step], suffix_match=False)
            generate_greedy(llm, prompts, 60, temperature=1, seed=0)
            lengths.append(get_acceptance_length(policy))
    assert 1.3 < lengths[0] < lengths[1] - 0.4


def test_a_chain_sized_budget_accepts_the_same_tokens_as_chains(trained):
    prompts = [generate_toy_text(seed, 10) for seed in range(3)]
    with start_llm(trained.target, trained.config()) as llm:
        policies = []
        for step in (3, (3, 4)):
            policies.append(force_draft_lens(llm, [step], **CHAINS_ONLY))
            generate_greedy(llm, prompts, 50)
    accepted = [[outcome.num_accepted.tolist() for outcome in p.outcomes] for p in policies]
    assert accepted[0] == accepted[1]


def test_repetitive_requests_use_suffix_matches_and_the_others_use_the_head(trained):
    """Greedy output of this model is periodic, and a short sampled output is not."""
    with start_llm(trained.target) as llm:
        seeds = [generate_toy_text(seed, 6) for seed in range(8)]
        prompts = [
            p + t
            for p, t in zip(
                seeds[:4], get_output_tokens(generate_greedy(llm, seeds[:4], 150)), strict=True
            )
        ]
    prompts += seeds[4:]
    params = [SamplingParams(max_tokens=200)] * 4
    params += [SamplingParams(max_tokens=30, temperature=1, seed=seed) for seed in range(4)]

    def measure_group_acceptance(spec, step):
        with start_llm(trained.target, spec) as llm:
            force_draft_lens(llm, [step], branches=False)
            results = llm.generate(prompts, params, use_tqdm=False)
        return np.reshape([r.avg_decoded_tokens_per_iter for r in results], (2, 4)).mean(1)

    head = measure_group_acceptance(trained.config(), 4)
    ngram = measure_group_acceptance(
        NGramDecodingConfig(max_draft_len=32, max_matching_ngram_size=8), 32
    )
    both = measure_group_acceptance(trained.config(), (4, 24))
    assert ngram[0] > 2 * head[0]
    assert head[1] > ngram[1]
    assert (both >= 0.95 * np.maximum(head, ngram)).all()


def test_after_long_matches_the_head_is_in_the_state_of_a_plain_prefill(trained, mocker):
    steps, prompt = mocker.spy(ModelRunner, "execute_step"), generate_toy_text(0, 6)
    with start_llm(trained.target, trained.config()) as llm:
        policy = force_draft_lens(llm, [(4, 40)] * 16 + [4] * 500)
        text = prompt + get_output_tokens(generate_greedy(llm, [prompt], 490))[0]
        assert max(outcome.num_accepted.max(initial=0) for outcome in policy.outcomes) > 10
        draft_after_matches = steps.spy_return_list[16].draft
        llm.set_draft_policy(4)
        generate_greedy(llm, [text[: int(draft_after_matches.requests.num_past)]], 6)
    prefilled_draft = next(
        output.draft
        for output in steps.spy_return_list[::-1]
        if output.draft.requests.num_past == draft_after_matches.requests.num_past
    )
    assert prefilled_draft is not draft_after_matches
    torch.testing.assert_close(
        prefilled_draft.probs, draft_after_matches.probs, atol=1e-3, rtol=1e-3
    )


def test_synthetic_acceptance_matches_its_rates_and_is_equal_across_policies(trained):
    with start_synthetic_llm(trained) as llm:
        policy = force_draft_lens(llm, [4])
        params = [SamplingParams(max_tokens=300, seed=seed) for seed in range(32)]
        llm.generate([[1]] * 32, params, use_tqdm=False)
        accepted = np.concatenate([outcome.num_accepted for outcome in policy.outcomes])
        assert [(accepted > i).mean() for i in range(4)] == pytest.approx(CHAT_RATES, abs=0.025)
        budget_policy = force_draft_lens(llm, [(4, 5)], **CHAINS_ONLY)
        llm.generate([[2]] * 32, params, use_tqdm=False)
    assert get_acceptance_length(budget_policy) == get_acceptance_length(policy)


def test_a_synthetic_second_choice_is_accepted_after_a_quarter_of_rejections(trained):
    with start_synthetic_llm(trained, [0.5]) as llm:
        policy = force_draft_lens(llm, [(1, 3)], per_request=False)
        llm.generate(
            [[1]] * 32, [SamplingParams(max_tokens=200, seed=s) for s in range(32)], use_tqdm=False
        )
    assert get_acceptance_length(policy) == pytest.approx(1 + 0.5 + 0.5 * 0.25, abs=0.025)


def test_the_budget_is_allocated_to_requests_with_high_acceptance(trained):
    high_rates, low_rates = [0.9**i for i in range(1, 5)], [0.2**i for i in range(1, 5)]
    params = [
        SamplingParams(max_tokens=400, seed=i, synthetic_acceptance_rates=rates)
        for i, rates in enumerate([high_rates, low_rates] * 8)
    ]
    with start_synthetic_llm(trained) as llm:
        policy = force_draft_lens(llm, [(4, 3)], **CHAINS_ONLY)
        llm.generate([[random.Random(i).randrange(128)] for i in range(16)], params, use_tqdm=False)
    steady_outcomes = policy.outcomes[30:80]
    drafted = np.mean([outcome.num_drafted for outcome in steady_outcomes], axis=0)
    assert drafted.sum() == pytest.approx(16 * 2)  # The budget holds no padding.
    assert drafted[::2].mean() > 3 > 1 > drafted[1::2].mean()

    def predict_num_accepted(outcome):
        counts, sums = outcome.acceptance_probs.sum(1).cumsum(1)
        return np.interp(32, counts, sums)

    num_accepted = sum(outcome.num_accepted.sum() for outcome in steady_outcomes)
    assert sum(map(predict_num_accepted, steady_outcomes)) == pytest.approx(num_accepted, rel=0.1)


def test_a_prompt_is_not_prefilled_until_its_first_tree_fits_too(trained):
    options = {"kv_cache_config": {"max_tokens": 400}, "max_num_tokens": 128}
    with start_llm(trained.target, trained.config(), **options) as llm:
        force_draft_lens(llm, [(4, 64)])
        generate_greedy(llm, [generate_toy_text(0, 20)], 4)
        generate_greedy(llm, [generate_toy_text(0, 20), generate_toy_text(1, 350)], [60, 20])
        assert sum(entry["numPrefillTokens"] for entry in llm.get_stats()) == 19 + 19 + 349
