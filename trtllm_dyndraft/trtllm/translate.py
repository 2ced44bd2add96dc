"""Translates this package's arguments to TensorRT-LLM's. Unknown arguments pass through."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trtllm_dyndraft.config.base import ConfigBase
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.sampling import RequestError
from trtllm_dyndraft.config.schedule import expand_tier_bounds, parse_schedule, validate_schedule
from trtllm_dyndraft.config.speculative import AutoDraftConfig
from trtllm_dyndraft.trtllm.settings import ExtensionSettings
from trtllm_dyndraft.trtllm.versions import UnsupportedError

logger = logging.getLogger(__name__)

# Keys that only the embedded engine has, with the values that describe what TensorRT-LLM does.
_TUNING_KEYS = {"quantize_drafter": (False,), "min_matching_ngram_size": (1,)}
_SAMPLING_KEYS = {
    "rejection_sample_method": ("match", "standard"),
    "synthetic_acceptance_rates": (None, []),
}
_BUDGET_KEYS = ("per_request", "suffix_match", "branches")


class Translation(NamedTuple):
    args: dict[str, Any]
    auto: AutoDraftConfig | None
    ignored: list[str]
    """Settings that TensorRT-LLM lacks, and that only tune performance."""
    unsupported: list[str]
    """Settings that TensorRT-LLM lacks, and that change behaviour."""

    def build_settings(self) -> ExtensionSettings:
        """Return the settings to run with. A config that selects auto overrides the environment."""
        if self.unsupported:
            raise UnsupportedError(_format_unsupported(", ".join(self.unsupported)))
        warn_about_ignored(self.ignored)
        settings = ExtensionSettings.from_environment() or ExtensionSettings()
        return settings.model_copy(update={"auto": self.auto or settings.auto})


def translate_args(llm_args: Mapping[str, Any]) -> Translation:
    """Split the arguments of `LLM` into TensorRT-LLM's and the rest."""
    args = {key: _convert_to_dicts(value) for key, value in llm_args.items()}
    EngineConfig.reject_boolean_numbers(args)
    auto, ignored = None, list[str]()
    unsupported = _pop_settings(
        args, {"device": (None, "cuda"), "float64_noise": (False,), "quantization": (None,)}
    )
    if isinstance(spec := args.get("speculative_config"), dict):
        auto, ignored = _pop_auto_config(spec)
        ignored += _pop_settings(spec, _TUNING_KEYS)
        unsupported += [f"speculative_config.{setting}" for setting in _translate_drafter(spec)]
    return Translation(args, auto, [f"speculative_config.{name}" for name in ignored], unsupported)


def translate_sampling_params(params: ConfigBase, upstream_class: Any) -> tuple[Any, list[str]]:
    """Return TensorRT-LLM's `SamplingParams`, and the tuning settings that it lacks."""
    fields = {key: value for key, value in params if key in params.model_fields_set}
    ignored = [] if fields.pop("max_draft_len", None) is None else ["SamplingParams.max_draft_len"]
    supported = {field.name for field in dataclasses.fields(upstream_class)}
    for key in fields.keys() - supported:
        field = type(params).model_fields.get(key)
        if fields.pop(key) not in (None, {}, field and field.default):
            raise RequestError(_format_unsupported(f"SamplingParams.{key}"), key)
    return upstream_class(**fields), ignored


def warn_about_ignored(names: Collection[str]) -> None:
    if names:
        logger.warning(
            "TensorRT-LLM ignores %s. This affects only the speed", ", ".join(sorted(names))
        )


def _convert_to_dicts(value: Any) -> Any:
    """Copy configs as dicts without their unset keys, so that TensorRT-LLM's defaults apply."""
    if isinstance(value, ConfigBase):
        keys = value.model_fields_set | {"decoding_type"}
        return {key: _convert_to_dicts(item) for key, item in value if key in keys}
    return (
        {key: _convert_to_dicts(item) for key, item in value.items()}
        if type(value) is dict
        else value
    )


def _pop_settings(args: dict[str, Any], neutral_values: Mapping[str, tuple[Any, ...]]) -> list[str]:
    """Remove the keys of `neutral_values`. Return `key=value` for those with another value."""
    values = {key: args.pop(key) for key in neutral_values if key in args}
    return [f"{key}={value!r}" for key, value in values.items() if value not in neutral_values[key]]


def _pop_auto_config(spec: dict[str, Any]) -> tuple[AutoDraftConfig | None, list[str]]:
    """Remove auto's keys from `spec`. Return its config, and the ignored settings."""
    fields = spec.pop("auto_config", None) or {}
    auto = AutoDraftConfig.model_validate(fields)
    if str(spec.get("draft_len_schedule")).lower() != "auto":
        if auto != AutoDraftConfig():
            raise ValueError('auto_config needs draft_len_schedule="auto"')
        return None, []
    del spec["draft_len_schedule"]
    if value := spec.get("max_concurrency"):
        raise ValueError(
            f'max_concurrency={value} and draft_len_schedule="auto" are both set: keep one'
        )
    ignored = [
        f"auto_config.{key}=True" for key in _BUDGET_KEYS if key in fields and getattr(auto, key)
    ]
    if not (spec.get("use_dynamic_tree") or spec.get("eagle_choices")):
        ignored += _pop_settings(spec, {"max_total_draft_tokens": (None,)})
    return auto, ignored


def _translate_drafter(spec: dict[str, Any]) -> list[str]:
    """Change `spec` to TensorRT-LLM's spellings, and return its unsupported settings."""
    if spec.get("rejection_sample_method") == "standard":
        spec["use_rejection_sampling"] = True
    if spec.get("decoding_type") == "DraftTarget":
        spec["decoding_type"] = "Draft_Target"
    schedule = spec.get("draft_len_schedule")
    if spec.get("decoding_type") == "NGram" and isinstance(schedule, Mapping):
        # TensorRT-LLM's NGram drafter, unlike its one-model drafters, reads keys as lower bounds.
        schedule = validate_schedule(parse_schedule(schedule), max_draft_len=None)
        spec["draft_len_schedule"] = expand_tier_bounds(schedule)
    return _pop_settings(spec, _SAMPLING_KEYS) + [
        f"{key}={spec[key]!r}"
        for key in ("speculative_model", "speculative_model_dir")
        if str(spec.get(key)).startswith("builtin:")
    ]


def _format_unsupported(setting: str) -> str:
    return f'TensorRT-LLM does not support {setting}: remove it, or use engine="embedded"'
