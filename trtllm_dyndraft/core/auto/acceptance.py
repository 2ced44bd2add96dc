"""Estimates the expected accepted draft tokens per request, for chains and for token budgets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from trtllm_dyndraft.config.speculative import MAX_TREE_NODES
from trtllm_dyndraft.core.policy import NUM_PROB_BINS, PROB_BINS_PER_OCTAVE, Outcome
from trtllm_dyndraft.core.shapes import MAX_BEAM_WIDTH, BudgetOptions
from trtllm_dyndraft.core.stats import count_by_position

DRAFT_TOKEN_GRID = np.concatenate(
    [np.arange(0, 2, 0.25), [2, 2.5], np.arange(3, 9), [11, 15, 19, 23, 28, 32, 40, 47, 63]]
)
"""The verified draft tokens per request at which an acceptance curve is sampled."""

_SMALL_BATCH_SIZE = 8
"""In a larger batch, the suffix match bursts of different requests average out."""
_PRIOR_ACCEPTANCE_RATE = 0.7
_PRIOR_NUM_REQUESTS = 16.0
"""The weight of the prior curves. It keeps drafting on until the calibration has converged."""
_RECENT_MATCH_WEIGHT = 0.75
"""The weight of the last steps' suffix matches, against their long-term mean, in a prediction."""
_CORRECTION_PRIOR_TOKENS = 15.0
"""The pseudo-count that shrinks the correction factor, accepted / predicted, toward 1."""

# Offsetting each depth's grid by a stride lets one np.interp call serve all depths.
_DEPTH_STRIDE = 1e4
_DEPTH_OFFSETS = _DEPTH_STRIDE * np.arange(MAX_TREE_NODES)[:, None]
_OFFSET_GRID = _DEPTH_OFFSETS + DRAFT_TOKEN_GRID


class ExponentialDecay:
    """The decay factor of a moving average. A larger batch has more samples, so decays faster."""

    def __init__(self, rate: float, total_weight: float = 0.0) -> None:
        self.total_weight = total_weight
        """The decayed number of requests observed."""
        self.num_skipped_steps = 0
        """The steps since the last call of `record_step`."""
        self._rate = rate

    def record_step(self, num_requests: int) -> float:
        """Add a step's weight, and return the factor by which to multiply earlier counts."""
        rate = min(self._rate * num_requests**0.5, 0.25)
        decay = (1 - rate) ** min(1 + self.num_skipped_steps, 4)
        # Cap the weight at this batch size's steady state, so that a larger batch fades quickly.
        decay /= max(self.total_weight * rate / num_requests, 1.0)
        self.total_weight, self.num_skipped_steps = self.total_weight * decay + num_requests, 0
        return decay


class PositionAcceptanceRates:
    """The acceptance probability of each position, given that the previous one was accepted.

    Each position's prior, of `prior_weight` drafts, is the previous position's probability times
    the observed ratio between the two. That ratio depends on the drafter more than on the text,
    so its counts decay more slowly.
    """

    def __init__(self, max_draft_len: int, rates: Sequence[float], prior_weight: float) -> None:
        self.conditional_probs = [0.0] * max_draft_len
        self._prior_weight = prior_weight
        self._counts = [(0.0, 0.0, 0.0, 0.0)] * max_draft_len
        counts = 4 * np.array([1.0, *(rates or [_PRIOR_ACCEPTANCE_RATE])][: max_draft_len + 1])
        self.add_counts(counts[:-1].tolist(), counts[1:].tolist(), decay=0.0)

    def add_counts(self, trials: Sequence[float], successes: Sequence[float], decay: float) -> None:
        """Add, for each verified position, the drafts that reached it and those accepted there."""
        slow_decay, prob = decay**0.2, 0.0
        for position, (recent_trials, recent_successes, expected, actual) in enumerate(
            self._counts
        ):
            if position < len(trials):
                num_trials, num_successes, fast_decay = trials[position], successes[position], decay
            else:  # Revert to the prior sooner, or a shift at this position goes undetected.
                num_trials, num_successes, fast_decay = 0, 0, decay**4
            recent_trials = recent_trials * fast_decay + num_trials
            recent_successes = recent_successes * fast_decay + num_successes
            expected = expected * slow_decay + num_trials * prob
            actual = actual * slow_decay + num_successes
            self._counts[position] = recent_trials, recent_successes, expected, actual
            weight = self._prior_weight if position else 0.0
            prior_mean = prob * min((actual + weight / 4) / (expected + weight / 4 + 1e-9), 1.0)
            prob = min((recent_successes + weight * prior_mean) / (recent_trials + weight), 1.0)
            self.conditional_probs[position] = prob


class ChainAcceptanceEstimator:
    """Tracks the fraction of requests that have a draft, and their acceptance by position."""

    def __init__(
        self, max_draft_len: int, rates: Sequence[float] = (), drafts_one_step_ahead: bool = False
    ) -> None:
        self._positions = PositionAcceptanceRates(max_draft_len, rates, prior_weight=12.0)
        self._draft_hit_rate = PositionAcceptanceRates(1, [1.0], prior_weight=0.0)
        self._decay = ExponentialDecay(0.03)
        self._drafts_one_step_ahead = drafts_one_step_ahead
        self._previous_draft_len = 0
        self._has_drafted = False

    def predict_accepted(self, draft_lens: np.ndarray) -> np.ndarray:
        """Return the expected accepted tokens per request, for a chain of each length."""
        return np.cumsum([0.0, *self._compute_rates()])[draft_lens]

    def observe_step(self, outcome: Outcome, num_requests: int) -> None:
        depth = outcome.choice.draft_len
        if not depth:
            self._decay.num_skipped_steps += 1
            return
        decay = self._decay.record_step(num_requests)
        num_drafting = int(np.count_nonzero(outcome.num_drafted))
        previous_len, self._previous_draft_len = self._previous_draft_len, depth
        if self._drafts_one_step_ahead and num_drafting and depth > previous_len > 0:
            # These drafts were made at the previous length, so later positions are no rejections.
            depth = min(depth, max(previous_len, int(outcome.num_drafted.max())))
        self._draft_hit_rate.add_counts([num_requests], [num_drafting], decay)
        if num_drafting:
            self._has_drafted = True
            successes = count_by_position(outcome.num_accepted, depth)[:depth]
            self._positions.add_counts([num_drafting, *successes[:-1]], successes, decay)

    def get_rates(self) -> list[float]:
        """Return each position's unconditional acceptance rate, or [] before any draft."""
        return self._compute_rates().tolist() if self._has_drafted else []

    def _compute_rates(self) -> np.ndarray:
        hit_rate = self._draft_hit_rate.conditional_probs[0]
        return hit_rate * np.cumprod(self._positions.conditional_probs)


class BudgetAcceptanceEstimator:
    """A moving average of each step's acceptance curves (see `compute_acceptance_curves`).

    It averages curves, and not histograms, because token selection happens within one step. The
    mean is scaled by accepted / predicted tokens, because calibration lags a workload shift.
    Suffix matches come in bursts, so their contribution also has an average over about two steps.
    """

    def __init__(
        self, max_draft_len: int, budget: BudgetOptions, rates: Sequence[float] = ()
    ) -> None:
        self._budget = budget
        self._depths = PositionAcceptanceRates(max_draft_len, rates, prior_weight=1.0)
        self._decay = ExponentialDecay(0.05, _PRIOR_NUM_REQUESTS)
        prior_histogram = build_synthetic_histogram(self._depths.conditional_probs, budget)
        self._mean_curves = compute_acceptance_curves(prior_histogram)
        self._mean_match_curves = np.zeros_like(self._mean_curves)
        self._recent_match_curves = np.zeros_like(self._mean_curves)
        self._has_observed = self._has_drafted = False
        self._num_predicted = self._num_accepted = 0.0

    def predict_accepted(self, draft_lens: np.ndarray, num_draft_tokens: np.ndarray) -> np.ndarray:
        """Return the expected accepted tokens per request, of `num_draft_tokens` verified."""
        prior = _CORRECTION_PRIOR_TOKENS
        correction_factor = (self._num_accepted + prior) / (self._num_predicted + prior)
        base = correction_factor * (
            self._mean_curves - _RECENT_MATCH_WEIGHT * self._mean_match_curves
        )
        curves = np.minimum(
            base + _RECENT_MATCH_WEIGHT * self._recent_match_curves, DRAFT_TOKEN_GRID
        )
        return interpolate_curves(curves, draft_lens, num_draft_tokens)

    def observe_step(self, outcome: Outcome, num_requests: int) -> bool:
        """Update the estimate. Return True if a suffix match burst began or ended."""
        choice, is_small = outcome.choice, num_requests <= _SMALL_BATCH_SIZE
        # A large batch has enough samples in every other step, which halves the host time.
        is_due = (
            is_small or choice.is_probe or self._decay.num_skipped_steps or not self._has_observed
        )
        if outcome.acceptance_probs is None or not choice.num_tokens or not is_due:
            self._decay.num_skipped_steps += 1
            return False
        decay = self._decay.record_step(num_requests)
        self._has_observed = True
        match_mass, *depth_masses = outcome.acceptance_probs[1].sum(1).tolist()
        self._has_drafted = self._has_drafted or any(depth_masses)
        self._depths.add_counts([num_requests, *depth_masses[:-1]], depth_masses, decay)
        histogram = self._extrapolate_depths(outcome.acceptance_probs / num_requests)
        curves = compute_acceptance_curves(histogram)
        step_weight = num_requests / self._decay.total_weight
        self._mean_curves += (curves - self._mean_curves) * step_weight

        num_draft_tokens = choice.num_tokens / num_requests - 1
        predicted = np.interp(num_draft_tokens, DRAFT_TOKEN_GRID, curves[len(depth_masses)])
        self._num_predicted = self._num_predicted * decay + num_requests * float(predicted)
        self._num_accepted = self._num_accepted * decay + int(outcome.num_accepted.sum())

        if not (is_small and self._budget.max_match_len):
            self._recent_match_curves[:] = self._mean_match_curves[:] = 0
            return False
        histogram[:, 0] = 0
        match_curves = curves - compute_acceptance_curves(histogram) if match_mass else 0.0
        self._mean_match_curves += (match_curves - self._mean_match_curves) * step_weight
        change = (match_curves - self._recent_match_curves) * max(step_weight, 0.6)
        self._recent_match_curves += change
        return bool(abs(change[-1, -1]) > 0.25)

    def get_rates(self) -> list[float]:
        """Return a chain's unconditional acceptance rates, or [] if no chain was drafted."""
        if self._budget.branches or not self._has_drafted:
            return []
        return np.cumprod(self._depths.conditional_probs).tolist()

    def _extrapolate_depths(self, histogram: np.ndarray) -> np.ndarray:
        """Extend `histogram` to `max_draft_len` with copies of its last row, scaled down."""
        num_rows, conditional_probs = histogram.shape[1], self._depths.conditional_probs
        extended = np.zeros((2, len(conditional_probs) + 1, NUM_PROB_BINS))
        extended[:, :num_rows] = histogram
        scales = list(accumulate(conditional_probs[num_rows - 1 :], mul))
        for depth, scale in enumerate(scales, num_rows):
            bin_offset = round(-PROB_BINS_PER_OCTAVE * math.log2(scale + 1e-9))
            if bin_offset < NUM_PROB_BINS:
                extended[:, depth, bin_offset:] = histogram[:, -1, : NUM_PROB_BINS - bin_offset]
        extended[1, num_rows:] *= np.array(scales)[:, None]
        return extended


def compute_acceptance_curves(histogram: np.ndarray) -> np.ndarray:
    """Return [depths, DRAFT_TOKEN_GRID] from a histogram like `Outcome.acceptance_probs`.

    Entry (d, n) is the sum of the n highest acceptance probabilities in rows 0 to d.
    """
    padded = np.zeros((2, histogram.shape[1], NUM_PROB_BINS + 2))
    padded[:, :, 1:-1] = histogram
    counts, sums = padded.cumsum(1).cumsum(2)
    counts[:, -1] = _DEPTH_STRIDE - 1
    counts += _DEPTH_OFFSETS[: len(counts)]
    return np.interp(_OFFSET_GRID[: len(counts)], counts.ravel(), sums.ravel())


def interpolate_curves(
    curves: np.ndarray, draft_lens: np.ndarray, num_draft_tokens: np.ndarray
) -> np.ndarray:
    """Evaluate `curves` at each pair of a depth and a number of draft tokens per request."""
    points = _DEPTH_STRIDE * draft_lens + np.minimum(num_draft_tokens, DRAFT_TOKEN_GRID[-1])
    return np.interp(points, _OFFSET_GRID[: len(curves)].ravel(), curves.ravel())


def build_synthetic_histogram(
    conditional_probs: Sequence[float], budget: BudgetOptions | None, match_len: int = 0
) -> np.ndarray:
    """Return one request's histogram, for a drafter whose top-1 token has `conditional_probs`."""
    rows, beam = [0.97 ** np.arange(1, match_len + 1)], np.ones(1)
    lower_rank_probs = 1 / np.arange(2, 1 + (budget.draft_topk if budget else 1)) ** 2
    for prob in conditional_probs:
        rows.append(np.outer(beam, [prob, *(1 - prob) * lower_rank_probs]).ravel())
        beam = np.sort(rows[-1])[-MAX_BEAM_WIDTH:]
    histogram = np.zeros((2, len(rows), NUM_PROB_BINS))
    for depth, row in enumerate(rows):
        row = row[row > 2 ** (-NUM_PROB_BINS / PROB_BINS_PER_OCTAVE)]
        bins = (-PROB_BINS_PER_OCTAVE * np.log2(row)).astype(int)
        np.add.at(histogram[:, depth].T, bins, np.column_stack([np.ones_like(row), row]))
    return histogram
