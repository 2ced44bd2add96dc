"""Loads and saves auto's profile for a TensorRT-LLM engine."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Any

from trtllm_dyndraft.core.auto.identity import build_model_identity
from trtllm_dyndraft.core.auto.profile import Profile

logger = logging.getLogger(__name__)

_ENGINE_KEYS = (
    "pipeline_parallel_size",
    "context_parallel_size",
    "moe_tensor_parallel_size",
    "moe_expert_parallel_size",
    "attn_backend",
)


def get_gpu_name() -> str | None:
    """Return the GPU's name. Every caller runs after TensorRT-LLM has imported torch."""
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_available() else None


def build_profile_identity(llm_args: Any) -> dict[str, str]:
    """Return the identity of a profile of this LLM, without the device, which a worker adds."""
    parallelism = "attention-DP" if llm_args.enable_attention_dp else "TP"
    revision, dtype = getattr(llm_args, "revision", None), getattr(llm_args, "dtype", "auto")
    return {
        **build_model_identity(llm_args.model, llm_args.speculative_config, revision, dtype=dtype),
        "engine": f"trtllm, {parallelism} {llm_args.tensor_parallel_size}",
        "engine.name": "trtllm",
        "engine.kv_cache_dtype": str(llm_args.kv_cache_config.dtype),
        "engine.cuda_graphs": str(llm_args.cuda_graph_config is not None),
        **{f"engine.{key}": str(getattr(llm_args, key, None)) for key in _ENGINE_KEYS},
    }


def load_profile(path: Path | None) -> Profile | None:
    """Load a profile in a worker. It logs errors, since raising on one rank blocks the others."""
    try:
        return Profile.load(path, _get_device_identity()) if path else None
    except (OSError, ValueError) as error:
        logger.warning("This worker ignores load_profile, and learns from live steps: %s", error)
        return None


def save_profile(profile: Profile, path: Path, identity: dict[str, str]) -> None:
    try:
        profile.model_copy(update={"identity": identity | _get_device_identity()}).update_file(path)
    except OSError as error:
        logger.error("The profile was not saved: %s", error)


def _get_device_identity() -> dict[str, str]:
    return {"device": name} if (name := get_gpu_name()) else {}
