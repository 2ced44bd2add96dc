"""Predicts step latency: a linear model, fitted to start-up timings and updated by live steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from trtllm_dyndraft.core.auto.cost_features import (
    CONTEXT_COLUMNS,
    EXPERT_COVARIANCE,
    PRIOR_COVARIANCE,
    PRIOR_MEAN,
    SEGMENT_COLUMNS,
    CostFeatures,
    Feature,
    build_cost_features,
    split_into_segments,
)
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions

_RESIDUAL_STDDEV = 0.02
"""The prior standard deviation of a shape's residual ratio."""
_OUTLIER_Z_SCORE = 2.5
_LEVEL_SHIFT_STEPS = 4
"""This many consecutive outliers on one side count as a level shift."""
_MAX_TIMINGS = 1024
# Bounds on the values of a stored profile, within which the fit cannot overflow.
_MAX_COUNT, _MIN_MS, _MAX_MS = 1 << 31, 1e-6, 1e9


class Timing(BaseModel):
    """The measured latency of one shape at one context length."""

    model_config = ConfigDict(allow_inf_nan=False)

    shape: BatchDescriptor
    context_len: int = Field(ge=0, le=_MAX_COUNT)
    step_ms: float = Field(ge=_MIN_MS, le=_MAX_MS)
    noise: float = Field(0.0, ge=0, le=1)
    """The standard error, relative to `step_ms`."""

    @field_validator("shape")
    @classmethod
    def _validate_shape(cls, shape: BatchDescriptor) -> BatchDescriptor:
        has_valid_sizes = 1 <= shape.batch_size <= shape.num_target_tokens <= _MAX_COUNT
        if not (has_valid_sizes and 0 <= shape.draft_len <= _MAX_COUNT):
            raise ValueError(f"(batch_size, draft_len, num_tokens)={tuple(shape)} is out of range")
        return shape


class DraftPrefillCost(BaseModel):
    """The latency of writing the drafter's KV for pending hidden states."""

    fixed_ms: float = Field(default=0.0, ge=0, le=_MAX_MS)
    token_ms: float = Field(default=0.0, ge=0, le=_MAX_MS)


class CostModel:
    """A Kalman filter over the feature weights, and a residual ratio for each shape.

    A shape's predicted latency is `features @ weights * residual_ratio`. The process noise scales
    all weights by a common factor, so a slowdown of the machine raises every shape's prediction,
    and not only that of the running shape.
    """

    def __init__(
        self,
        timings: Sequence[Timing],
        budget: BudgetOptions | None,
        max_draft_steps: int | None,
        *,
        has_mask_tokens: bool = False,
        supports_experts: bool = False,
    ) -> None:
        self._has_mask_tokens = has_mask_tokens
        self._prior_covariance = PRIOR_COVARIANCE + supports_experts * EXPERT_COVARIANCE
        self._budget, self._max_draft_steps = budget, max_draft_steps
        self._residual_ratios: dict[BatchDescriptor, float] = {}
        self._residual_variances: dict[BatchDescriptor, float] = {}
        self._noise = max((max(timing.noise, 0.01) for timing in timings), default=0.05)
        self._context_lens: dict[tuple[BatchDescriptor, int], int] = {}
        self._scale_samples_ms: list[float] | None = None if timings else []  # None once scaled
        self._outlier_ratios: list[float] = []
        self._reset_to_prior(min((timing.step_ms for timing in timings), default=1.0))
        if timings:
            self._fit_timings(timings)

    def build_features(self, shapes: Sequence[BatchDescriptor]) -> CostFeatures:
        return build_cost_features(
            shapes, self._budget, self._max_draft_steps, self._has_mask_tokens
        )

    def predict_step_ms(self, features: CostFeatures, num_cached_tokens: float) -> np.ndarray:
        """Return [shapes]: the latency of a decode step."""
        context_ms = features.per_cached_token @ self._weights[CONTEXT_COLUMNS] * num_cached_tokens
        ratios = [self._residual_ratios.get(shape, 1.0) for shape in features.shapes]
        step_ms = (features.static @ self._weights + context_ms) * ratios
        return np.maximum(step_ms, self._scale_ms / 10)

    def predict_shape_ms(self, shape: BatchDescriptor, context_len: int) -> float:
        """Return the latency of `shape` with `context_len` cached tokens in each request."""
        features = self.build_features([shape])
        return float(self.predict_step_ms(features, shape.batch_size * context_len)[0])

    def get_residual_ratio(self, shape: BatchDescriptor) -> float:
        """Return the ratio of a shape's predicted latency to its linear prediction."""
        return self._residual_ratios.get(shape, 1.0)

    def predict_marginal_ms(
        self,
        features: CostFeatures,
        num_cached_tokens: int,
        num_prefill_tokens: int,
        num_tokens: np.ndarray,
    ) -> np.ndarray:
        """Return [shapes]: the latency that verifying `num_tokens` adds to a prefill step."""
        # Use the mean slope over a longer interval, since the total falls between breakpoints.
        endpoints = np.append(2 * num_prefill_tokens + num_tokens, num_prefill_tokens)
        endpoint_ms = split_into_segments(endpoints) @ self._weights[SEGMENT_COLUMNS]
        token_ms = (endpoint_ms[:-1] - endpoint_ms[-1]) / (num_prefill_tokens + num_tokens)
        columns = slice(Feature.INTERCEPT + 1, SEGMENT_COLUMNS.start)
        other_ms = features.build_matrix(num_cached_tokens)[:, columns] @ self._weights[columns]
        return other_ms + token_ms * num_tokens

    def predict_stderr_ms(
        self, features: CostFeatures, num_cached_tokens: int, index: int
    ) -> np.ndarray:
        """Return [shapes]: the standard error of each latency relative to that of shape `index`."""
        matrix = features.build_matrix(num_cached_tokens)
        step_ms = self.predict_step_ms(features, num_cached_tokens)
        matrix -= np.outer(step_ms / step_ms[index], matrix[index])
        variances = [self._residual_variances.get(s, _RESIDUAL_STDDEV**2) for s in features.shapes]
        model_variances = ((matrix @ self._covariance) * matrix).sum(1).clip(0)
        return np.sqrt(model_variances + variances * step_ms**2)

    def observe_step(
        self, features: CostFeatures, index: int, num_cached_tokens: int, step_ms: float
    ) -> bool:
        """Update the model with a live step of shape `index`. Return True after a level shift."""
        shape, row = features.shapes[index], features.static[index].copy()
        row[CONTEXT_COLUMNS] = features.per_cached_token[index] * num_cached_tokens
        if self._scale_samples_ms is not None:
            # The fastest of the first three steps sets the scale, since any one may stall.
            self._scale_samples_ms.append(step_ms / float(row @ PRIOR_MEAN))
            if len(self._scale_samples_ms) < 3:
                return False
            self._reset_to_prior(min(self._scale_samples_ms))
            self._scale_samples_ms = None
        drift = self._weights * (self._noise / 4)
        self._covariance += drift[:, None] * drift

        ratio = self.get_residual_ratio(shape)
        variance = self._residual_variances.get(shape, _RESIDUAL_STDDEV**2)
        fitted_ms = max(float(row @ self._weights), self._scale_ms / 10)
        gains = self._covariance @ row
        stderr_ms = math.sqrt(float(row @ gains) + (variance + self._noise**2) * fitted_ms**2)
        z_score = (step_ms / ratio - fitted_ms) / stderr_ms
        if self._handle_level_shift(z_score, step_ms / ratio / fitted_ms):
            return True
        # Clipping bounds the effect of a stall.
        z_score = min(max(z_score, -2 * _OUTLIER_Z_SCORE), _OUTLIER_Z_SCORE)
        self._noise = min(max(self._noise * math.sqrt(0.95 + 0.05 * z_score**2), 0.003), 0.3)
        gains /= stderr_ms
        self._weights += gains * z_score
        self._covariance -= gains[:, None] * gains
        residual_gain = variance * fitted_ms / stderr_ms
        self._residual_ratios[shape] = ratio * (1 + residual_gain * z_score)
        self._residual_variances[shape] = variance - residual_gain**2 + (_RESIDUAL_STDDEV / 30) ** 2
        self._record_context_len(shape, num_cached_tokens // shape.batch_size)
        return False

    def inflate_covariance(self, fraction: float) -> None:
        """Move the covariance `fraction` of the way to the prior, so estimates are probed again."""
        prior = self._prior_covariance * self._scale_ms**2
        self._covariance += (prior - self._covariance) * min(fraction, 1.0)

    def export_timings(self) -> list[Timing]:
        """Return the predictions for all observed shapes. Fitting them gives a similar model."""
        return [
            Timing(
                shape=shape,
                context_len=context_len,
                step_ms=self.predict_shape_ms(shape, context_len),
                noise=self._noise / 2,
            )
            for (shape, _), context_len in list(self._context_lens.items())
        ]

    def _handle_level_shift(self, z_score: float, ratio: float) -> bool:
        """Track consecutive outliers. After enough, rescale all weights and return True."""
        ratios = self._outlier_ratios
        if abs(z_score) < _OUTLIER_Z_SCORE or (ratios and (ratios[0] > 1) != (ratio > 1)):
            ratios.clear()
            return False
        ratios.append(ratio)
        if len(ratios) < _LEVEL_SHIFT_STEPS:
            return False
        ratio = min(ratios) if ratio > 1 else max(ratios)
        ratios.clear()
        self._weights *= ratio
        self._scale_ms *= ratio
        self.inflate_covariance(math.log(ratio) ** 2 / 4)
        return True

    def _record_context_len(self, shape: BatchDescriptor, context_len: int) -> None:
        """Keep one context length per shape and power of two, for `export_timings`."""
        if len(self._context_lens) < _MAX_TIMINGS:
            self._context_lens[shape, context_len.bit_length()] = context_len

    def _reset_to_prior(self, scale_ms: float) -> None:
        self._scale_ms = scale_ms
        self._weights = PRIOR_MEAN * scale_ms
        self._covariance = self._prior_covariance * scale_ms**2

    def _fit_timings(self, timings: Sequence[Timing]) -> None:
        """Fit the weights by iteratively reweighted Bayesian least squares, then the residuals."""
        step_ms, noise, num_cached_tokens = np.array(
            [(t.step_ms, t.noise, t.shape.batch_size * t.context_len) for t in timings]
        ).T
        features = self.build_features([timing.shape for timing in timings])
        matrix = features.build_matrix(num_cached_tokens[:, None])
        prior_mean, cholesky = self._weights, np.linalg.cholesky(self._covariance)
        relative_error = np.hypot(noise, _RESIDUAL_STDDEV)
        stderr_ms = relative_error * step_ms
        for _ in range(4):
            whitened = matrix @ cholesky / stderr_ms[:, None]
            posterior = np.linalg.inv(whitened.T @ whitened + np.eye(len(prior_mean)))
            self._weights = prior_mean + cholesky @ posterior @ whitened.T @ (
                (step_ms - matrix @ prior_mean) / stderr_ms
            )
            fitted_ms = np.maximum(matrix @ self._weights, self._scale_ms / 10)
            # Downweight a noisy timing far above the fit: it is probably a stall.
            stderr_ms = np.maximum(
                relative_error * fitted_ms, (step_ms - fitted_ms) / 1.5 * noise / relative_error
            )
        self._covariance = cholesky @ posterior @ cholesky.T
        # Live steps may have a constant overhead that the timer does not measure.
        self._covariance[Feature.INTERCEPT, Feature.INTERCEPT] += (0.1 * self._scale_ms) ** 2
        for timing, measured_ratio in zip(timings, (step_ms / fitted_ms).tolist(), strict=True):
            ratio = self.get_residual_ratio(timing.shape)
            gain = _RESIDUAL_STDDEV**2 / (_RESIDUAL_STDDEV**2 + timing.noise**2)
            self._residual_ratios[timing.shape] = ratio + gain * (measured_ratio - ratio)
            self._residual_variances[timing.shape] = _RESIDUAL_STDDEV**2 * (1 - gain)
            self._record_context_len(timing.shape, timing.context_len)
