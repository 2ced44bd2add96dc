"""The acceptance estimators against direct counting and sorting."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unittest.core.auto.simulator import CHAT, RAGGED
from trtllm_dyndraft.core.auto.acceptance import (
    DRAFT_TOKEN_GRID,
    BudgetAcceptanceEstimator,
    ChainAcceptanceEstimator,
    compute_acceptance_curves,
    interpolate_curves,
)
from trtllm_dyndraft.core.policy import NUM_PROB_BINS, Choice, Load, Outcome


def observe_step(estimator, draft_len, drafted, accepted, acceptance_probs=None):
    load = Load(len(drafted), len(drafted))
    choice = Choice(draft_len, None if acceptance_probs is None else len(drafted) + sum(drafted))
    outcome = Outcome(load, choice, np.array(drafted), np.array(accepted), None, acceptance_probs)
    estimator.observe_step(outcome, len(drafted))


def build_histogram(rows):
    acceptance_probs = np.zeros((2, len(rows), NUM_PROB_BINS))
    for depth, row in enumerate(rows):
        for prob in row:
            acceptance_probs[:, depth, int(-4 * np.log2(prob))] += 1, prob
    return acceptance_probs


def test_unverified_positions_are_not_rejections():
    estimator, rng = ChainAcceptanceEstimator(4), np.random.default_rng(0)
    for draft_len in [4, 1, 1, 2] * 20:
        accepted = (rng.random((4000, 1)) < CHAT[:draft_len]).sum(1)
        observe_step(estimator, draft_len, [draft_len] * 4000, accepted)
    assert estimator.get_rates() == pytest.approx(CHAT[:4], abs=0.015)


def test_requests_without_a_draft_lower_the_rates_proportionally():
    estimator = ChainAcceptanceEstimator(4)
    for _ in range(50):
        observe_step(estimator, 2, [2, 0, 0, 0] * 16, [2, 0, 0, 0] * 16)
    assert estimator.get_rates() == pytest.approx([0.25] * 4, abs=0.01)


def test_drafts_that_stay_short_show_that_longer_lengths_add_nothing():
    estimator = ChainAcceptanceEstimator(4)
    for _ in range(50):
        observe_step(estimator, 4, [1] * 64, [1] * 64)
    assert estimator.get_rates() == pytest.approx([1, 0, 0, 0], abs=0.01)


def test_drafts_made_before_a_length_increase_are_not_rejections():
    estimator = ChainAcceptanceEstimator(4, drafts_one_step_ahead=True)
    for draft_len in [1, 4] * 25:
        observe_step(estimator, draft_len, [1] * 64, [1] * 64)
    assert estimator.get_rates() == pytest.approx([1] * 4, abs=0.01)


def test_a_small_batch_soon_outweighs_the_large_one_before_it():
    estimator = ChainAcceptanceEstimator(1)
    for accepted in [[0] * 256] * 50 + [[1]] * 50:
        observe_step(estimator, 1, [1] * len(accepted), accepted)
    assert estimator.get_rates()[0] > 0.7


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.floats(0.01, 1), max_size=12), min_size=1, max_size=5))
def test_a_curve_sums_the_highest_probabilities_to_within_a_bin(rows):
    curves = compute_acceptance_curves(build_histogram(rows))
    for depth in range(len(rows)):
        ranked = sorted((prob for row in rows[: depth + 1] for prob in row), reverse=True)
        for num_tokens in DRAFT_TOKEN_GRID[DRAFT_TOKEN_GRID % 1 == 0]:
            expected = sum(ranked[: int(num_tokens)])
            (actual,) = interpolate_curves(curves, np.array([depth]), np.array([num_tokens]))
            assert expected * 2**-0.25 - 1e-6 <= actual <= expected + 1e-6


def test_undrafted_depths_are_extrapolated():
    estimator = BudgetAcceptanceEstimator(4, RAGGED)
    for _ in range(100):
        observe_step(
            estimator,
            2,
            [2] * 25,
            [2] * 16 + [1] * 4 + [0] * 5,
            25 * build_histogram([[], [0.8], [0.64]]),
        )
    (accepted,) = estimator.predict_accepted(np.array([4]), np.array([4]))
    assert accepted == pytest.approx(0.8 + 0.8**2 + 0.8**3 + 0.8**4, rel=0.01)


def test_token_selection_does_not_cross_steps():
    estimator = BudgetAcceptanceEstimator(2, RAGGED)
    for _ in range(50):
        observe_step(estimator, 2, [2], [2], build_histogram([[], [1.0], [1.0]]))
        observe_step(estimator, 2, [2], [0], build_histogram([[], [0.01], [0.01]]))
    assert estimator.predict_accepted(np.array([2]), np.array([1])) == pytest.approx(
        [0.5], abs=0.02
    )


@pytest.mark.parametrize("num_accepted", [0, 64, 256])
def test_accepted_tokens_correct_miscalibrated_probabilities(num_accepted):
    estimator, accepted = BudgetAcceptanceEstimator(1, RAGGED), np.arange(256) < num_accepted
    for _ in range(20):
        observe_step(estimator, 1, [1] * 256, accepted, build_histogram([[], [0.5] * 256]))
    (expected,) = estimator.predict_accepted(np.array([1]), np.array([1]))
    assert expected == pytest.approx(accepted.mean(), abs=0.05)
