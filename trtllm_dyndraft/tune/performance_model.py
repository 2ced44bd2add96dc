"""Predicts one replica's steady-state throughput and latency from a profile."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from statistics import mode
from typing import NamedTuple

from trtllm_dyndraft.core.auto.profile import Profile


class SteadyState(NamedTuple):
    """The performance at constant concurrency, where prefill and decode share the steps."""

    tokens_per_s: float
    requests_per_s: float
    ttft_ms: float
    tpot_ms: float


@dataclass(frozen=True)
class PerformanceModel:
    profile: Profile
    input_len: int | None = None
    output_len: int | None = None
    measured_prefill_token_ms: float | None = None

    def __post_init__(self) -> None:
        if not self.profile.timings:
            raise ValueError("the profile holds no step times: save it after the engine has run")
        if not self.profile.acceptance_rates:
            raise ValueError("the profile holds no acceptance rates: give --acceptance")

    @cached_property
    def context_len(self) -> int:
        """A request's mean context while it decodes, or else the most common timed one."""
        if self.input_len:
            return self.input_len + (self.output_len or 0) // 2
        return mode(timing.context_len for timing in self.profile.timings)

    @cached_property
    def max_batch_size(self) -> int:
        return max(timing.shape.batch_size for timing in self.profile.timings)

    @cached_property
    def max_draft_len(self) -> int:
        return max(timing.shape.draft_len for timing in self.profile.timings)

    @cached_property
    def prefill_token_ms(self) -> float:
        """The measured prefill latency per token, or else the slope at the largest timed steps."""
        if self.measured_prefill_token_ms:
            return self.measured_prefill_token_ms
        max_tokens = max(timing.shape.num_target_tokens for timing in self.profile.timings) + 1
        min_tokens = max_tokens // 4 or 1
        added_ms = self.profile.step_ms(max_tokens, 0, 0) - self.profile.step_ms(min_tokens, 0, 0)
        return max(added_ms, 0.0) / (max_tokens - min_tokens)

    def predict_goodput(self, batch_size: int, draft_len: int) -> float:
        """Return the output tokens per second while the whole batch decodes."""
        return self.profile.goodput(batch_size, draft_len, self.context_len)

    def predict_step_ms(self, batch_size: int, draft_len: int) -> float:
        return self.profile.step_ms(batch_size, draft_len, self.context_len)

    def predict_steady_state(self, batch_size: int, draft_len: int) -> SteadyState | None:
        """Return the steady state, or None if `input_len` or `output_len` is unknown."""
        if not self.input_len or not self.output_len:
            return None
        prefill_ms = self.input_len * self.prefill_token_ms
        decode_ms = (
            1000 * batch_size * self.output_len / self.predict_goodput(batch_size, draft_len)
        )
        # While one request runs, every other slot is refilled once.
        request_ms = decode_ms + batch_size * prefill_ms
        requests_per_s = 1000 * batch_size / request_ms
        return SteadyState(
            tokens_per_s=requests_per_s * self.output_len,
            requests_per_s=requests_per_s,
            # A request waits for half a step, and then its prefill lengthens the next one.
            ttft_ms=1.5 * self.predict_step_ms(batch_size, draft_len) + prefill_ms,
            tpot_ms=(request_ms - prefill_ms) / self.output_len,
        )
