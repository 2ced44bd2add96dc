"""The output has the target's distribution for any draft. Both models are Markov chains."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from tests.draft_trees import pack_chains
from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.sampling.sampler import NewRequestData, Sampler

TARGET = np.array([[4, 3, 2, 1], [1, 1, 5, 3], [2, 5, 1, 2], [3, 1, 1, 5]]) / 10
DRAFTER = np.array([[2, 2, 5, 1], [3, 1, 4, 2], [1, 7, 1, 1], [1, 3, 3, 3]]) / 10
NUM_SLOTS, NUM_SAMPLES = 10_000, 200_000
SLOTS = np.arange(NUM_SLOTS)
METHODS = ["match", "standard", "block"]


class Simulation:
    """A batch of NUM_SLOTS requests, each of which decodes from token 0."""

    def __init__(self, device, method, drafter=DRAFTER, token_ids=None, **settings):
        self.device, self.params = device, SamplingParams(**{"temperature": 1, **settings})
        self.sampler = Sampler(NUM_SLOTS + 1, 4, device, method)
        self.target = self.to_tensor(np.log(TARGET)).float()
        self.drafter = None if drafter is None else self.to_tensor(np.log(drafter)).float()
        self.token_ids = None if token_ids is None else self.to_tensor(token_ids)
        self.rng = np.random.default_rng(0)
        self.sampler.add_requests(
            [NewRequestData(r, self.params, 7, r, [0], 1, frozenset()) for r in SLOTS]
        )

    def to_tensor(self, array):
        return torch.tensor(array, device=self.device)

    def choose_chain_lengths(self, confidences):
        """Return random lengths that end at the first token of draft probability <= 0.25."""
        confident_len = np.cumprod(confidences[:, :-1] > 0.25, axis=1).sum(1) + (
            confidences.shape[1] > 0
        )
        return 1 + np.minimum(confident_len, self.rng.integers(5, size=NUM_SLOTS))

    def propose_drafts(self, roots, positions, draft_len):
        tokens, confidences, logits = [self.to_tensor(roots)], [torch.ones(NUM_SLOTS)], []
        for depth in range(draft_len):
            if self.drafter is None:
                tokens.append(self.to_tensor(DRAFTER.argmax(1))[tokens[-1]])
                confidences.append(confidences[0])
                continue
            logits.append(self.drafter[tokens[-1]])
            slots_and_positions = map(self.to_tensor, (SLOTS, positions + depth))
            token, confidence = self.sampler.sample_draft_tokens(
                logits[-1], self.token_ids, *slots_and_positions, 1
            )
            tokens.append(token[:, 0])
            confidences.append(confidence[:, 0].cpu())
        return (
            torch.stack(tokens, 1).cpu().numpy(),
            torch.stack(confidences, 1)[:, 1:].numpy(),
            logits,
        )

    def run_step(self, roots, positions, draft_len, active):
        """Return the [requests, draft_len + 1] emitted tokens, padded with -1."""
        tokens, confidences, draft_logits = self.propose_drafts(roots, positions, draft_len)
        lengths = self.choose_chain_lengths(confidences) * active
        layout = {"padding": 3, "padding_slot": NUM_SLOTS, "device": self.device}
        tree = pack_chains(SLOTS, positions, tokens, lengths, **layout)
        verify_output = self.sampler.verify_draft_tokens(
            self.target[tree.tokens], tree, draft_logits, self.token_ids
        )
        samples, num_usable = (tensor.cpu().numpy() for tensor in verify_output)

        depths = np.arange(draft_len + 1)
        emitted = samples.take((lengths.cumsum() - lengths)[:, None] + depths, mode="clip")
        is_reached = depths < num_usable[:, None]
        is_reached[:, 1:] &= np.cumprod(emitted[:, :-1] == tokens[:, 1:], axis=1, dtype=bool)
        emitted[~is_reached] = -1
        self.sampler.update_token_history(self.to_tensor(SLOTS), self.to_tensor(emitted))
        return emitted

    def generate_three_tokens(self, num_samples=NUM_SAMPLES):
        """Return [num_samples, 3] tokens. Each round restarts from token 0 at new positions."""
        draft_lens, rounds = itertools.cycle([3, 1, 2, 0, 3, 2, 1]), []
        for start in range(0, 8 * num_samples // NUM_SLOTS, 8):
            sequences, counts = np.zeros((NUM_SLOTS, 8), np.int64), np.zeros(NUM_SLOTS, np.int64)
            while counts.min() < 3:
                emitted = self.run_step(
                    sequences[SLOTS, counts], start + counts, next(draft_lens), counts < 3
                )
                slot, depth = np.nonzero(emitted >= 0)
                sequences[slot, counts[slot] + depth + 1] = emitted[slot, depth]
                counts += (emitted >= 0).sum(1)
            rounds.append(sequences[:, 1:4])
        return np.concatenate(rounds)


def compute_p_value(sequences, get_next_probs=lambda sequence: TARGET[sequence[-1]]):
    """Return the chi-square p-value of the joint distribution; 0 for an impossible sequence."""
    probs = np.array(
        [
            get_next_probs([0])[a] * get_next_probs([0, a])[b] * get_next_probs([0, a, b])[c]
            for a, b, c in itertools.product(range(4), repeat=3)
        ]
    )
    counts = np.bincount(sequences @ [16, 4, 1], minlength=64)
    if counts[probs == 0].any():
        return 0
    return stats.chisquare(counts[probs > 0], probs[probs > 0] * len(sequences)).pvalue


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("drafter", [DRAFTER, None], ids=["markov", "one-hot"])
def test_three_tokens_have_the_target_joint_distribution(device, method, drafter):
    assert compute_p_value(Simulation(device, method, drafter).generate_three_tokens()) > 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_distribution_is_exact_with_penalties_truncation_and_a_draft_vocabulary(device, method):
    def get_next_probs(sequence):
        counts = np.bincount(sequence, minlength=4)
        logits = np.log(TARGET[sequence[-1]]) + np.array([0, 0.3, 0, 0]) - 0.45 * counts
        weights = np.exp(logits / 0.8)
        weights[weights < 0.15 * weights.max()] = 0
        return weights / weights.sum()

    settings = {
        "temperature": 0.8,
        "min_p": 0.15,
        "frequency_penalty": 0.45,
        "logit_bias": {1: 0.3},
    }
    simulation = Simulation(device, method, DRAFTER[:, [3, 0, 2]], [3, 0, 2], **settings)
    assert compute_p_value(simulation.generate_three_tokens(NUM_SLOTS), get_next_probs) > 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_nan_logits_are_reached_only_as_often_as_the_target_emits_their_token(device, method):
    simulation = Simulation(device, method)
    simulation.target[2] = np.nan
    simulation.choose_chain_lengths = lambda confidences: np.full(NUM_SLOTS, 4)
    emitted = simulation.run_step(SLOTS * 0, SLOTS * 0, 3, True)
    assert stats.chisquare(np.bincount(emitted[:, 0]), TARGET[0] * NUM_SLOTS).pvalue > 1e-3
    assert (emitted[emitted[:, 0] == 2, 1] == -1).all()


def test_chi_square_detects_verification_against_wrong_draft_logits(device):
    simulation = Simulation(device, "standard")
    verify = simulation.sampler.verify_draft_tokens
    simulation.sampler.verify_draft_tokens = lambda logits, tree, drafts, ids: verify(
        logits, tree, [0.8 * level for level in drafts], ids
    )
    assert compute_p_value(simulation.generate_three_tokens(50_000)) < 1e-9


def test_chi_square_detects_block_verification_without_per_step_noise(device):
    simulation = Simulation(device, "block")
    simulation.sampler.update_token_history = lambda slots, emitted: None
    assert compute_p_value(simulation.generate_three_tokens()) < 1e-6


@pytest.mark.parametrize(("method", "is_exact"), [("match", True), ("standard", False)])
def test_only_match_stays_exact_if_a_token_is_dropped_by_its_own_probability(
    device, method, is_exact
):
    simulation = Simulation(device, method)
    simulation.choose_chain_lengths = lambda confidences: (
        1 + np.cumprod(confidences > 0.25, axis=1).sum(1)
    )
    assert (compute_p_value(simulation.generate_three_tokens(50_000)) > 1e-3) == is_exact


def test_match_output_does_not_depend_on_the_drafter(device):
    sequences = [
        Simulation(device, "match", q).generate_three_tokens(NUM_SLOTS)
        for q in (DRAFTER, TARGET, None)
    ]
    assert np.array_equal(sequences[0], sequences[1])
    assert np.array_equal(sequences[0], sequences[2])


def measure_mean_accepted(simulation, draft_len):
    simulation.choose_chain_lengths = lambda confidences: np.full(NUM_SLOTS, 1 + draft_len)
    steps = [simulation.run_step(SLOTS * 0, SLOTS * 0 + 8 * i, draft_len, True) for i in range(8)]
    return (np.concatenate(steps) >= 0).sum(1).mean() - 1


@pytest.mark.parametrize("method", METHODS)
def test_a_drafter_that_equals_the_target_is_always_accepted(device, method):
    assert measure_mean_accepted(Simulation(device, method, TARGET), 3) == pytest.approx(
        3, abs=1e-3
    )


def test_standard_and_block_acceptance_lengths_match_closed_forms(device):
    standard_mean = block_mean = 0
    for length in (1, 2, 3):
        for sequence in itertools.product(range(4), repeat=length):
            p, q = (probs[(0, *sequence[:-1]), sequence] for probs in (TARGET, DRAFTER))
            standard_mean += np.minimum(p, q).prod()
            block_mean += min(q[:split].prod() * p[split:].prod() for split in range(length + 1))

    assert block_mean > standard_mean + 0.1
    assert measure_mean_accepted(Simulation(device, "standard"), 3) == pytest.approx(
        standard_mean, abs=0.015
    )
    assert measure_mean_accepted(Simulation(device, "block"), 3) == pytest.approx(
        block_mean, abs=0.015
    )


def test_mean_expected_acceptance_is_the_sum_of_min_p_q(device):
    simulation = Simulation(device, "standard")
    tokens, confidences, _ = simulation.propose_drafts(SLOTS * 0, SLOTS * 0, 1)
    tree = pack_chains(SLOTS, SLOTS * 0, tokens, device=device)
    probs = simulation.to_tensor(confidences.repeat(2))

    ratios = simulation.sampler.compute_expected_acceptance(
        simulation.target[tree.tokens], tree, probs
    )

    assert not ratios[::2].any()
    assert ratios[1::2].mean().item() == pytest.approx(
        np.minimum(TARGET, DRAFTER)[0].sum(), abs=0.01
    )
