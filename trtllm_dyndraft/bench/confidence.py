"""Confidence intervals for ratios of throughputs that were measured in repeated runs.

All errors are standard errors of the ratio's logarithm, from the jackknife over runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import numpy as np

ALPHA = 0.05
MIN_RUNS = 3

type Runs = Sequence[tuple[float, float]]
"""The tokens and the seconds of each run. Both are positive."""


@dataclass(frozen=True)
class RatioEstimate:
    """A ratio and its 95% confidence interval, which is None with fewer than `MIN_RUNS` runs."""

    value: float
    interval: tuple[float, float] | None = None
    is_interleaved: bool = True

    @property
    def is_conclusive(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 1 <= self.interval[1]

    def __str__(self) -> str:
        if self.interval is None:
            return f"{self.value:.3f} inconclusive (under {MIN_RUNS} runs)"
        low, high = self.interval
        text = f"{self.value:.3f} [{low:.3f}, {high:.3f}]{'' if self.is_interleaved else '*'}"
        return text if self.is_conclusive else f"{text} inconclusive"


@dataclass(frozen=True)
class Comparison:
    """The pooled throughput of one arm over that of another."""

    ratio: float
    run_count: int
    run_error: float | None
    """The error of a single run. None with fewer than `MIN_RUNS` runs."""
    degrees_of_freedom: int
    is_interleaved: bool
    """Whether the arms alternated. If not, drift of the host is common to all runs of an arm,
    so more runs do not reduce the error."""

    def compute_margin(self, tail_probability: float) -> float:
        """Return the factor between `ratio` and a one-sided confidence bound."""
        from scipy.special import stdtrit

        assert self.run_error is not None
        error = self.run_error / math.sqrt(self.run_count if self.is_interleaved else 1)
        quantile = stdtrit(self.degrees_of_freedom, 1 - tail_probability)
        return math.exp(min(quantile * error, 100))  # The limit prevents an overflow.


def compare_paired(runs: Runs, reference_runs: Runs, *, is_interleaved: bool) -> Comparison:
    """Compare two arms whose runs of one index had the same requests."""
    return _compare_runs(runs, reference_runs, is_paired=True, is_interleaved=is_interleaved)


def compare_unpaired(runs: Runs, reference_runs: Runs) -> Comparison:
    """Compare two arms that ran separately, on different requests."""
    return _compare_runs(runs, reference_runs, is_paired=False, is_interleaved=False)


def compare_prediction(predicted_rate: float, runs: Runs) -> Comparison:
    """Compare a prediction, which has no sampling error of its own, with measured runs."""
    return compare_paired([(predicted_rate, 1.0)] * len(runs), runs, is_interleaved=False)


def estimate_ratio(primary: Comparison, others: Sequence[Comparison] = ()) -> RatioEstimate:
    """Estimate an arm's ratio to the fastest of several references.

    `primary` compares it with the reference that measured fastest. That selection is subject to
    noise, so the interval is for the minimum of all the true ratios: its bounds are the lowest of
    their lower bounds, and the lowest of their Bonferroni-corrected upper bounds.
    """
    if primary.run_error is None:
        return RatioEstimate(primary.ratio, None, primary.is_interleaved)
    # A reference that `drop_behind` stopped early is assumed to be as noisy as `primary`.
    comparisons = [
        replace(primary, ratio=c.ratio, run_count=c.run_count, is_interleaved=c.is_interleaved)
        if c.run_error is None
        else c
        for c in (primary, *others)
    ]
    low = min(c.ratio / c.compute_margin(ALPHA / 2) for c in comparisons)
    high = min(c.ratio * c.compute_margin(ALPHA / 2 / len(comparisons)) for c in comparisons)
    is_interleaved = all(comparison.is_interleaved for comparison in comparisons)
    return RatioEstimate(primary.ratio, (low, max(high, primary.ratio)), is_interleaved)


def average_estimates(estimates: Sequence[RatioEstimate]) -> RatioEstimate:
    """Return the geometric mean. Averaging the bounds allows for errors that are correlated."""
    value = geometric_mean(estimate.value for estimate in estimates)
    intervals = [estimate.interval for estimate in estimates if estimate.interval]
    if len(intervals) < len(estimates):
        return RatioEstimate(value)
    low, high = map(geometric_mean, zip(*intervals, strict=True))
    return RatioEstimate(value, (low, high), all(e.is_interleaved for e in estimates))


def _compare_runs(
    runs: Runs, reference_runs: Runs, *, is_paired: bool, is_interleaved: bool
) -> Comparison:
    run_count, run_error = min(len(runs), len(reference_runs)), None
    if run_count >= MIN_RUNS:
        logs, reference_logs = map(_compute_jackknife_logs, (runs, reference_runs))
        terms = [logs - reference_logs] if is_paired else [logs, reference_logs]
        # Each term contributes the standard deviation of the jackknife's pseudo-values.
        run_error = math.hypot(*((len(term) - 1) * term.std(ddof=1) for term in terms))
    ratio = _compute_pooled_rate(runs) / _compute_pooled_rate(reference_runs)
    return Comparison(ratio, run_count, run_error, run_count - 1, is_interleaved)


def _compute_pooled_rate(runs: Runs) -> float:
    return sum(tokens for tokens, _ in runs) / sum(seconds for _, seconds in runs)


def _compute_jackknife_logs(runs: Runs) -> np.ndarray:
    """Return the logarithm of the pooled rate without each run."""
    values = np.array(runs, dtype=float)
    remainders = np.maximum(values.sum(axis=0) - values, values.min(axis=0))
    return np.log(remainders[:, 0]) - np.log(remainders[:, 1])
