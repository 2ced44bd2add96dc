"""Each request is sampled under its own settings. The oracle is transformers' logits processors."""

import math
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.draft_trees import pack_chains, pack_trees
from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.sampling import logprobs as logprobs_module
from trtllm_dyndraft.sampling.sampler import NewRequestData, Sampler

VOCAB_SIZE, END_ID, PROMPT = 12, 0, [3, 4, 4]
METHODS = ["match", "standard", "block"]


def make_sampler(*all_params, method="match", emitted=(), seed=0):
    sampler = Sampler(len(all_params) + 1, VOCAB_SIZE, "cpu", method)
    tokens, end_ids = [*PROMPT, *emitted], frozenset({END_ID})
    sampler.add_requests(
        [
            NewRequestData(slot, params, seed, slot, tokens, len(PROMPT), end_ids)
            for slot, params in enumerate(all_params)
        ]
    )
    return sampler


def make_random_logits(count, seed=0):
    return 2 * torch.randn(count, VOCAB_SIZE, generator=torch.Generator().manual_seed(seed))


def compute_reference_logprobs(logits, params, emitted):
    """Return the log probabilities of the token after PROMPT and `emitted`."""
    ids, scores = torch.tensor([PROMPT + emitted]), logits[None].clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, scores)
    counted = PROMPT[max(params.prompt_ignore_length or 0, 0) :] + emitted
    for token, count in Counter(counted).items():
        scores[0, token] -= params.presence_penalty + params.frequency_penalty * count
    for processor in (
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, END_ID),
        transformers.TemperatureLogitsWarper(params.temperature or 1.0),
        transformers.MinPLogitsWarper(params.min_p),
        transformers.TopKLogitsWarper(params.top_k or VOCAB_SIZE),
        transformers.TopPLogitsWarper(params.top_p),
    ):
        scores = processor(ids, scores)
    return scores[0].log_softmax(0)


any_params = st.builds(
    SamplingParams,
    temperature=st.sampled_from([None, 0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 2, 5, 100]),
    top_p=st.sampled_from([0.1, 0.6, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.4]),
    min_tokens=st.integers(0, 6),
    logit_bias=st.dictionaries(st.integers(0, 5), st.sampled_from([-math.inf, -1.5, 4.0])),
    repetition_penalty=st.sampled_from([0.7, 1.0, 1.6]),
    presence_penalty=st.sampled_from([0.0, -0.5, 1.1]),
    frequency_penalty=st.sampled_from([0.0, 0.8]),
    prompt_ignore_length=st.sampled_from([None, -1, 0, 1, 2, 3, 10**30]),
    logprobs_mode=st.just("processed"),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(any_params, min_size=1, max_size=3), st.integers(0, 1000))
def test_each_node_is_processed_as_if_its_ancestors_had_been_emitted(all_params, seed):
    count = len(all_params)
    sampler = make_sampler(*all_params, emitted=[5], seed=seed)  # as after a preemption
    sampler.update_token_history(torch.arange(count), torch.tensor([[4, 5, -1]] * count))
    paths = [[], [5], [7], [7, 7], [5, 2]]
    nodes = ([5, 5, 7, 7, 2] * count, [-1, 0, 0, 2, 1] * count, [0, 1, 1, 2, 2] * count)
    tree = pack_trees(range(count), [len(PROMPT) + 2] * count, [5] * count, *nodes)
    logits = make_random_logits(5 * count, seed)

    samples, _ = sampler.verify_draft_tokens(logits, tree)
    result = sampler.compute_logprobs(logits, tree, samples, VOCAB_SIZE)

    for node, sample in enumerate(samples):
        expected = compute_reference_logprobs(
            logits[node], all_params[node // 5], [5, 4, 5, *paths[node % 5]]
        )
        torch.testing.assert_close(result.top_logprobs[node], expected[result.top_ids[node]])
        torch.testing.assert_close(result.logprobs[node], expected[sample])
        assert expected[sample] > -math.inf
        assert result.top_ids[node, result.ranks[node] - 1] == sample


def test_raw_logprobs_ignore_the_settings(monkeypatch):
    monkeypatch.setattr(logprobs_module, "_MAX_DENSE_LOGPROBS", 3 * VOCAB_SIZE)
    params = SamplingParams(temperature=0.5, top_k=3, logit_bias={2: 50})
    sampler = make_sampler(params, params.model_copy(update={"logprobs_mode": "processed"}))
    logits, tree = make_random_logits(4).bfloat16(), pack_chains([0, 1], [2, 2], [[4, 2]] * 2)

    result = sampler.compute_logprobs(
        logits, tree, sampler.verify_draft_tokens(logits, tree)[0], 20
    )

    expected = logits[:2].float().log_softmax(1)
    assert result.logprobs.tolist() == pytest.approx([*expected[:, 2].tolist(), 0, 0])
    torch.testing.assert_close(result.top_logprobs[:2], expected.sort(descending=True).values)


def test_greedy_expected_acceptance_is_one_only_for_the_argmax(monkeypatch):
    monkeypatch.setattr(logprobs_module, "_MAX_DENSE_LOGPROBS", 2 * VOCAB_SIZE)
    tree = pack_trees([0], [2], [5], [4, 1, 2, 5, 6], [-1, 0, 0, 2, 3], [0, 1, 1, 2, 3], 1, 1)
    logits = torch.eye(VOCAB_SIZE)[[2, 5, 9, 6, 0, 0]]
    ratios = make_sampler(SamplingParams()).compute_expected_acceptance(
        logits, tree, torch.full((6,), 0.3)
    )
    assert ratios.tolist() == [0, 0, 1, 0, 1, 0]


def test_expected_acceptance_of_siblings_sums_to_at_most_one():
    tree = pack_trees([0], [2], [4], [4, 1, 2, 5], [-1, 0, 0, 2], [0, 1, 1, 2])
    sampler, probs = (
        make_sampler(SamplingParams(temperature=1)),
        torch.tensor([1, 1, 2, 4]) / VOCAB_SIZE,
    )
    ratios = sampler.compute_expected_acceptance(torch.zeros(4, VOCAB_SIZE), tree, probs)
    assert ratios.tolist() == pytest.approx([0, 2 / 3, 1 / 3, 1 / 4])


@pytest.mark.parametrize("method", METHODS)
def test_greedy_requests_stay_greedy_in_a_mixed_batch(method):
    greedy = [{"temperature": t} for t in (None, 0, 1e-9)]
    greedy += [
        {"temperature": 5, **truncation}
        for truncation in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1})
    ]
    sampler = make_sampler(
        *(SamplingParams(**s) for s in [*greedy, {"temperature": 5}]), method=method
    )
    logits, tree = make_random_logits(14), pack_chains(range(7), [2] * 7, [[4, 1]] * 7)

    samples, num_usable = sampler.verify_draft_tokens(
        logits, tree, [make_random_logits(7, seed=1)], None
    )

    assert samples[:12].tolist() == logits[:12].argmax(1).tolist()
    assert num_usable[:6].tolist() == [2] * 6


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logit_marks_only_its_node_even_at_a_banned_token(method, temperature):
    params = SamplingParams(temperature=temperature, logit_bias={7: -math.inf})
    sampler = make_sampler(params, params, method=method)
    logits, tree = make_random_logits(4), pack_chains([0, 1], [2, 2], [[4, 1]] * 2)
    expected, _ = sampler.verify_draft_tokens(logits, tree, [logits[::2].clone()], None)
    draft_logits = [logits[::2].clone()]
    logits[0, 7] = math.nan

    samples, _ = sampler.verify_draft_tokens(logits, tree, draft_logits, None)

    assert samples.tolist() == [-1, *expected[1:].tolist()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e300, "top_k": 10**30, "top_p": 1e-300, "min_p": 1e-300},
        {"temperature": 1e-5, "repetition_penalty": 1e-300, "frequency_penalty": -1e300},
        {"temperature": 1e-5, "repetition_penalty": 1e300, "logit_bias": {4: 1e300, 5: -1e300}},
        {
            "temperature": 1,
            "min_tokens": 10**30,
            "logit_bias": dict.fromkeys(range(VOCAB_SIZE), -math.inf),
        },
    ],
)
def test_extreme_settings_and_infinite_logits_give_valid_tokens(method, extreme):
    params = SamplingParams(**extreme, logprobs_mode="processed")
    sampler = make_sampler(params, method=method, emitted=[4], seed=-(10**40))
    logits, tree = make_random_logits(3), pack_chains([0], [3], [[4, 4, 5]])
    logits[0, 4], logits[1, 4], logits[2] = math.inf, -math.inf, -math.inf

    samples, _ = sampler.verify_draft_tokens(logits, tree, [logits[2:], logits[:1]], None)

    assert set(samples.tolist()) <= set(range(VOCAB_SIZE))
    assert sampler.compute_logprobs(logits, tree, samples, 0).logprobs.isfinite().all()


@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
def test_non_finite_draft_logits_give_distinct_valid_tokens(non_finite):
    sampler = make_sampler(SamplingParams(), SamplingParams(temperature=1))
    slots, token_ids = torch.arange(2), torch.tensor([9, 2, 7, 5])

    tokens, probs = sampler.sample_draft_tokens(
        torch.full((2, 4), non_finite), token_ids, slots, slots, 4
    )

    assert tokens.sort().values.tolist() == [[2, 5, 7, 9]] * 2
    assert probs.tolist() == [[0.25] * 4] * 2


def test_draft_sampling_applies_logit_bias_and_temperature():
    sampler = make_sampler(
        SamplingParams(logit_bias={9: -math.inf}), SamplingParams(temperature=0.5)
    )
    slots, token_ids = torch.arange(2), torch.tensor([9, 2, 7])
    logits = torch.tensor([[4.0, 1, 3]] * 2).log()

    tokens, probs = sampler.sample_draft_tokens(logits, token_ids, slots, slots, 2)

    assert tokens[0].tolist() == [7, 2]
    assert probs[0].tolist() == pytest.approx([3 / 4, 1 / 4])
    assert probs[1].tolist() == pytest.approx(
        [{9: 16, 2: 1, 7: 9}[t] / 26 for t in tokens[1].tolist()]
    )


@pytest.mark.parametrize(
    ("prompt_ignore_length", "expected_logits"),
    [(None, [-1.5, -2.5, -1.5, 1]), (2, [0.5, -1.5, -1.5, 1]), (99, [0.5, 0.5, -1.5, 1])],
)
def test_drafter_penalties_count_the_prompt_after_prompt_ignore_length(
    prompt_ignore_length, expected_logits
):
    penalties = {"repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 1}
    params = SamplingParams(**penalties, prompt_ignore_length=prompt_ignore_length)
    sampler, slots = make_sampler(params, emitted=[5]), torch.arange(1)

    tokens, probs = sampler.sample_draft_tokens(
        torch.ones(1, 4), torch.tensor([3, 4, 5, 6]), slots, slots, 4
    )

    torch.testing.assert_close(probs[0], torch.tensor(expected_logits).softmax(0)[tokens[0] - 3])


def test_reused_slot_has_no_state_of_the_previous_request():
    sampler = make_sampler(SamplingParams(temperature=9, logit_bias={1: 99}, presence_penalty=99))
    sampler.update_token_history(torch.tensor([0]), torch.tensor([[6]]))
    logits, tree = torch.eye(VOCAB_SIZE)[[6]], pack_chains([0], [2], [[4]])
    for params in (SamplingParams(), SamplingParams(presence_penalty=99)):
        sampler.add_requests([NewRequestData(0, params, 0, 0, PROMPT, len(PROMPT), frozenset())])
        assert sampler.verify_draft_tokens(logits, tree)[0].tolist() == [6]
