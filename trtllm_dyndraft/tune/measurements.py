"""The stored measurements of one model on one device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from trtllm_dyndraft.bench.acceptance import parse_acceptance, parse_speculative_config
from trtllm_dyndraft.bench.report import Environment, Report, read_json
from trtllm_dyndraft.bench.tables import format_number, print_partial_notice, print_table
from trtllm_dyndraft.core.auto.identity import validate_checkpoints
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.tune.constraints import MAX_LEN


class Measurements(Report):
    """Auto's profile, with the prefill latency and the workload's mean lengths."""

    kind: Literal["tune"] = "tune"
    profile: Profile
    setup: Environment | None = None
    prefill_token_ms: float | None = Field(None, gt=0, allow_inf_nan=False)
    input_len: int | None = Field(None, gt=0, le=MAX_LEN)
    output_len: int | None = Field(None, gt=0, le=MAX_LEN)

    @property
    def device(self) -> str | None:
        return self.setup.hardware if self.setup else self.profile.identity.get("device")

    def print_summary(self) -> None:
        print_partial_notice(self)
        rates = " ".join(f"{rate:.2f}" for rate in self.profile.acceptance_rates)
        rows = {
            "Timed step shapes": format_number(len(self.profile.timings)),
            "Acceptance by position": rates or "-",
            "Prefill ms per token": format_number(self.prefill_token_ms, 3),
            "Mean prompt tokens": format_number(self.input_len),
            "Mean output tokens": format_number(self.output_len),
        }
        print_table(str(self.setup or self.device or "Profile"), ["Measured", ""], rows.items())

    def copy_with_rates(self, rates: Sequence[float]) -> Measurements:
        profile = self.profile.model_copy(update={"acceptance_rates": list(rates)})
        return self.model_copy(update={"profile": profile})


def load_measurements(
    path: Path, model: str, acceptance: str | None = None, base: Mapping[str, Any] | None = None
) -> Measurements:
    """Load a file of `tune --save-profile` or auto's `save_profile`, and validate its identity."""
    content = read_json(path)
    is_tune_result = isinstance(content, dict) and "format_version" in content
    measurements = (
        Measurements.load(path) if is_tune_result else Measurements(profile=Profile.load(path))
    )
    base, identity = base or {}, measurements.profile.identity
    validate_checkpoints(
        path,
        identity,
        model,
        parse_speculative_config(base),
        base.get("revision"),
        base.get("dtype"),
        base.get("quantization"),
    )
    if acceptance is None:
        return measurements
    if measurements.setup:
        measurements.setup.acceptance = "synthetic"
    return measurements.copy_with_rates(compute_mean_rates(acceptance))


def compute_mean_rates(acceptance: str) -> list[float]:
    return [fmean(rates) for rates in zip_longest(*parse_acceptance(acceptance), fillvalue=0.0)]
