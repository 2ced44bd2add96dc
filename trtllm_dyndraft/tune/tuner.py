"""Applies the tuning rules to a copy of the base config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trtllm_dyndraft.tune.constraints import TuningConstraints
from trtllm_dyndraft.tune.context import LlmArgs, TuningContext, require_drafter
from trtllm_dyndraft.tune.hardware import detect_hardware, parse_hardware
from trtllm_dyndraft.tune.measurements import Measurements
from trtllm_dyndraft.tune.model_size import read_model_size
from trtllm_dyndraft.tune.performance_model import PerformanceModel
from trtllm_dyndraft.tune.rules import RULES, Recommendation
from trtllm_dyndraft.tune.sla import check_sla


@dataclass(frozen=True)
class TuningResult:
    context: TuningContext
    config: dict[str, Any]
    """The base config with every override, before conversion to a server's format."""
    recommendations: dict[str, Recommendation]
    """By the name of the setting."""

    def list_notes(self) -> Iterator[str]:
        """Yield the SLA result and the limitations of the predictions."""
        context, max_batch_size = self.context, self.config["max_batch_size"]
        perf_model = context.perf_model
        tp_size = self.recommendations["tensor_parallel_size"].value
        if sla_result := check_sla(context):
            yield sla_result.message
        drafter = perf_model.profile.identity.get("drafter", "").partition(" ")[0]
        if drafter not in ("", require_drafter(context.base).decoding_type):
            yield f"The profile was measured with another kind of drafter, {drafter}."
        if max_batch_size > perf_model.max_batch_size:
            yield f"Step times above a batch of {perf_model.max_batch_size} are extrapolated."
        if tp_size not in (None, context.base.get("tensor_parallel_size") or 1):
            yield f"Step times were not measured at tensor_parallel_size={tp_size}: tune there."
        sizes = [size for size in context.batch_sizes if size <= max_batch_size]
        slower_sizes = [
            size
            for size in sizes
            if perf_model.predict_goodput(size, context.get_draft_len(size))
            < perf_model.predict_goodput(size, 0)
        ]
        if slower_sizes and context.constraints.min_draft_len:
            yield (
                f"Speculation is predicted to lose at {len(slower_sizes)} of {len(sizes)} batch "
                f"sizes, from {slower_sizes[0]}. --allow-off lets the schedule reach 0, but stock "
                "TensorRT-LLM then drafts poorly for the requests that were running."
            )


def build_context(
    model: str,
    base: LlmArgs,
    constraints: TuningConstraints,
    measurements: Measurements,
    *,
    is_local: bool = False,
) -> TuningContext:
    """Return the rules' inputs. `is_local` means that `measurements` are from this host."""
    hardware_name = constraints.hardware or (None if is_local else measurements.device)
    perf_model = PerformanceModel(
        measurements.profile,
        constraints.input_len or measurements.input_len,
        constraints.output_len or measurements.output_len,
        measurements.prefill_token_ms,
    )
    hardware = (
        parse_hardware(hardware_name)
        if hardware_name
        else detect_hardware(device=base.get("device"))
    )
    # On a CPU, this config can only be the embedded engine's, for which auto means float32.
    is_embedded_cpu = hardware.is_cpu and constraints.server != "vllm"
    is_float32 = is_embedded_cpu and base.get("dtype", "auto") == "auto"
    args = {**base, "dtype": "float32"} if is_float32 else base
    size = read_model_size(model, args, dequantizes=is_embedded_cpu)
    return TuningContext(base, constraints, perf_model, hardware, size)


def apply_rules(context: TuningContext) -> TuningResult:
    config, recommendations = dict(context.base), {}
    for setting, recommend in RULES.items():
        recommendations[setting] = recommend(context, config)
        config = merge_config(config, recommendations[setting].override)
    return TuningResult(context, config, recommendations)


def merge_config(config: LlmArgs, override: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with an override applied, section by section. A None removes its key."""
    result = dict(config)
    for key, value in override.items():
        if value is None:
            result.pop(key, None)
        elif key.endswith("_config"):
            result[key] = merge_config(result.get(key) or {}, value)
        else:
            result[key] = value
    return result
