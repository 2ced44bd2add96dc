"""The features of the linear step latency model, and the Gaussian prior on their weights."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions

TOKEN_BUCKETS = (
    *(1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96),
    *(quarters << octave for octave in range(5, 8) for quarters in range(4, 8)),
    *(1024, 1280, 1536, 2048, 3072, 4096),
)
"""The breakpoints of the piecewise-linear model of latency against target tokens."""

_SEGMENT_STARTS, _SEGMENT_WIDTHS = np.array(TOKEN_BUCKETS[:-1]), np.diff(TOKEN_BUCKETS)


class Feature(IntEnum):
    """The columns of a feature matrix. One column for each token segment follows them."""

    INTERCEPT = 0
    REQUESTS = 1
    HAS_DRAFT = 2
    DRAFT_STEPS = 3
    DRAFT_ROWS = 4  # drafter input rows, summed over draft steps
    HAS_BUDGET = 5
    CACHED_TOKENS = 6
    TARGET_ATTENTION = 7  # cached tokens x target tokens per request
    DRAFT_ATTENTION = 8  # cached tokens x draft steps


CONTEXT_COLUMNS = slice(Feature.CACHED_TOKENS, Feature.DRAFT_ATTENTION + 1)
SEGMENT_COLUMNS = slice(len(Feature), None)

# Each weight's mean and standard deviation, in units of the fastest step's latency.
_PRIOR = {
    Feature.INTERCEPT: (1.0, 1.0),
    Feature.REQUESTS: (0.0, 0.002),
    Feature.HAS_DRAFT: (0.01, 0.02),
    Feature.DRAFT_STEPS: (0.03, 0.02),
    Feature.DRAFT_ROWS: (1e-4, 5e-4),
    Feature.HAS_BUDGET: (0.005, 0.01),
    Feature.CACHED_TOKENS: (1e-5, 5e-5),
    Feature.TARGET_ATTENTION: (1e-7, 3e-6),
    Feature.DRAFT_ATTENTION: (2e-7, 3e-6),
}


def _build_prior() -> tuple[np.ndarray, np.ndarray]:
    """Return the prior mean and covariance of all weights."""
    segment_priors = [(0.003, max(0.003, 0.015 / width)) for width in _SEGMENT_WIDTHS]
    mean, stddev = np.array([*(_PRIOR[feature] for feature in Feature), *segment_priors]).T
    covariance = np.diag(stddev**2)
    # Segment slopes follow a random walk, so an untimed segment resembles its neighbours.
    indices = np.arange(len(_SEGMENT_WIDTHS))
    covariance[SEGMENT_COLUMNS, SEGMENT_COLUMNS] += 0.001**2 * np.minimum.outer(indices, indices)
    # One common factor: on a compute-bound device, such as a CPU, these weights are all large.
    loadings = np.zeros_like(mean)
    loadings[[Feature.DRAFT_ROWS, Feature.HAS_BUDGET, Feature.TARGET_ATTENTION]] = 1e-3, 0.1, 5e-6
    loadings[SEGMENT_COLUMNS] = 0.02
    return mean, covariance + np.outer(loadings, loadings)


def _build_expert_covariance() -> np.ndarray:
    """Return the covariance that a mixture of experts adds to the prior.

    T tokens that each select k of E experts activate about `1 - exp(-T * k / E)` of them, so the
    latency of reading their weights is concave in T. Each component has one value of `E / k`.
    """
    loadings = np.zeros((4, len(PRIOR_MEAN)))
    activated = -np.expm1(-np.array(TOKEN_BUCKETS) / np.array([[8], [16], [32], [64]]))
    loadings[:, SEGMENT_COLUMNS] = 3.0 * np.diff(activated) / _SEGMENT_WIDTHS
    return loadings.T @ loadings


PRIOR_MEAN, PRIOR_COVARIANCE = _build_prior()
EXPERT_COVARIANCE = _build_expert_covariance()


class CostFeatures(NamedTuple):
    """The feature values of `shapes`, split by whether they scale with the context."""

    shapes: Sequence[BatchDescriptor]
    static: np.ndarray
    """[shapes, features] Zero in `CONTEXT_COLUMNS`."""
    per_cached_token: np.ndarray
    """[shapes, context features] `CONTEXT_COLUMNS` for each cached token of the batch."""

    def build_matrix(self, num_cached_tokens: float | np.ndarray) -> np.ndarray:
        """Return a new [shapes, features] matrix for a batch with `num_cached_tokens`."""
        matrix = self.static.copy()
        matrix[:, CONTEXT_COLUMNS] = self.per_cached_token * num_cached_tokens
        return matrix


def build_cost_features(
    shapes: Sequence[BatchDescriptor],
    budget: BudgetOptions | None,
    max_draft_steps: int | None,
    has_mask_tokens: bool = False,
) -> CostFeatures:
    """Return the features of `shapes` on an engine with these `EngineCapabilities` fields."""
    batch_sizes, draft_lens, num_tokens, has_budget = np.array(
        [(*shape[:2], shape.num_target_tokens, bool(shape.num_tokens)) for shape in shapes], float
    ).T
    if has_mask_tokens:
        num_tokens = batch_sizes * np.maximum(2 * draft_lens, 1)
    beam_widths = [budget.get_beam_width(s) if budget and s.num_tokens else 1 for s in shapes]
    draft_steps = draft_lens.clip(0, max_draft_steps)
    matrix = np.zeros((len(shapes), len(PRIOR_MEAN)))
    matrix[:, Feature.INTERCEPT] = matrix[:, Feature.CACHED_TOKENS] = 1
    matrix[:, Feature.REQUESTS] = batch_sizes
    matrix[:, Feature.HAS_DRAFT] = draft_lens > 0
    matrix[:, Feature.DRAFT_STEPS] = matrix[:, Feature.DRAFT_ATTENTION] = draft_steps
    # A block drafter computes the rows of all depths too, but in one draft step.
    matrix[:, Feature.DRAFT_ROWS] = (draft_steps > 0) * draft_lens * batch_sizes * beam_widths
    matrix[:, Feature.HAS_BUDGET] = has_budget
    matrix[:, Feature.TARGET_ATTENTION] = num_tokens / batch_sizes
    matrix[:, SEGMENT_COLUMNS] = split_into_segments(num_tokens)
    per_cached_token = matrix[:, CONTEXT_COLUMNS].copy()
    matrix[:, CONTEXT_COLUMNS] = 0
    return CostFeatures(shapes, matrix, per_cached_token)


def split_into_segments(num_tokens: np.ndarray) -> np.ndarray:
    """Return [len(num_tokens), segments]: the tokens in each segment. The last is unbounded."""
    return (num_tokens[:, None] - _SEGMENT_STARTS).clip(0, [*_SEGMENT_WIDTHS[:-1], np.inf])
