"""Converts a tuned config to the YAML of stock trtllm-serve or vLLM."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import yaml

from trtllm_dyndraft.trtllm.translate import translate_args
from trtllm_dyndraft.tune.context import LlmArgs, require_drafter
from trtllm_dyndraft.tune.tuner import TuningResult

logger = logging.getLogger(__name__)

_VLLM_METHODS = {
    "DFlash": "dflash",
    "DSpark": "dspark",
    "Eagle": "eagle3",
    "Eagle3": "eagle3",
    "MTP": "mtp",
    "NGram": "ngram",
}
_VLLM_KEYS = {
    "dtype": "dtype",
    "enable_chunked_prefill": "enable-chunked-prefill",
    "load_format": "load-format",
    "max_batch_size": "max-num-seqs",
    "max_num_tokens": "max-num-batched-tokens",
    "max_seq_len": "max-model-len",
    "pipeline_parallel_size": "pipeline-parallel-size",
    "quantization": "quantization",
    "revision": "revision",
    "tensor_parallel_size": "tensor-parallel-size",
    "tokenizer": "tokenizer",
    "trust_remote_code": "trust-remote-code",
}


def format_yaml(result: TuningResult, partial_reason: str | None = None) -> str:
    """Return the server's config, under a comment with the reason for each tuned setting."""
    spec_config = result.config.get("speculative_config") or {}
    if any(str(value).startswith("builtin:") for value in spec_config.values()):
        logger.warning("Only trtllm-dyndraft serve loads a builtin: head, not a stock server")
    convert = convert_to_vllm if result.context.constraints.server == "vllm" else convert_to_trtllm
    reasons = {"From a partial result": partial_reason} if partial_reason else {}
    reasons |= {name: r.reason for name, r in result.recommendations.items() if r.override}
    comments = [" ".join(f"# {name}: {reason}".split()) for name, reason in reasons.items()]
    # `engine` only selects what to measure on, and is not a server setting.
    config = convert({key: value for key, value in result.config.items() if key != "engine"})
    # Inline tables read best for a schedule, but not for a whole file without sections.
    style = None if any(isinstance(value, dict) for value in config.values()) else False
    body = yaml.safe_dump(config, sort_keys=False, default_flow_style=style, width=math.inf)
    return "\n".join([*comments, body])


def convert_to_trtllm(config: LlmArgs) -> dict[str, Any]:
    """Return the config for `trtllm-serve`, without the keys that only this package has."""
    translation = translate_args(config)
    # A builtin: head stays in the config, and `format_yaml` warns about it.
    if dropped := [s for s in translation.ignored + translation.unsupported if "builtin:" not in s]:
        logger.warning("Left out, since trtllm-serve does not know them: %s", ", ".join(dropped))
    return translation.args


def convert_to_vllm(config: LlmArgs) -> dict[str, Any]:
    """Return the flags for `vllm serve --config`."""
    flags = {flag: config[key] for key, flag in _VLLM_KEYS.items() if key in config}
    dropped = config.keys() - {*_VLLM_KEYS, "speculative_config"}
    if kv_cache_dtype := (config.get("kv_cache_config") or {}).get("dtype"):
        flags["kv-cache-dtype"] = kv_cache_dtype
        if len(config["kv_cache_config"]) == 1:
            dropped.remove("kv_cache_config")
    if dropped:
        logger.warning("Left out of vLLM's config: %s", ", ".join(sorted(dropped)))
    if config.get("speculative_config"):
        spec_config = require_drafter(config)
        settings = {
            "method": _VLLM_METHODS.get(spec_config.decoding_type, "draft_model"),
            "model": spec_config.speculative_model,
            "num_speculative_tokens": spec_config.max_draft_len,
            "num_speculative_tokens_per_batch_size": _list_tiers(spec_config.schedule or {}),
            "prompt_lookup_min": getattr(spec_config, "min_matching_ngram_size", None),
            "prompt_lookup_max": getattr(spec_config, "max_matching_ngram_size", None),
        }
        present = {key: value for key, value in settings.items() if value is not None}
        flags["speculative-config"] = json.dumps(present, default=str)
    return flags


def _list_tiers(schedule: Mapping[int, int]) -> list[tuple[int, int, int]]:
    """Return each tier's first batch size, last batch size and length."""
    min_sizes = [1, *(bound + 1 for bound in schedule)]
    return list(zip(min_sizes, schedule, schedule.values(), strict=False))
