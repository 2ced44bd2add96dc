"""Reads a checkpoint's config.json for profile identities and memory estimates, without torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtllm_dyndraft.core.checkpoint_paths import find_local_directory

SHAPE_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "sliding_window",
    # Mixture of experts, and multi-head latent attention.
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "first_k_dense_replace",
    "kv_lora_rank",
    "q_lora_rank",
)
_QUANTIZATION_KEYS = ("quant_method", "quant_algo", "kv_cache_quant_algo", "format", "bits")
_CONFIG_FILES = ["config.json", "hf_quant_config.json"]


def read_model_config(
    source: str, revision: str | None = None, local_files_only: bool = False
) -> dict[str, Any]:
    """Return the decoder's config, flattened, with the scheme's name under `quantization`."""
    if not (directory := find_local_directory(source)):
        from huggingface_hub import snapshot_download

        directory = Path(
            snapshot_download(
                source,
                revision=revision,
                allow_patterns=_CONFIG_FILES,
                local_files_only=local_files_only,
            )
        )
    config_path, modelopt_path = (directory / name for name in _CONFIG_FILES)
    config = json.loads(config_path.read_bytes())
    modelopt_config = json.loads(modelopt_path.read_bytes()) if modelopt_path.is_file() else {}
    quantization = config.get("quantization_config") or modelopt_config.get("quantization", {})
    scheme = " ".join(str(quantization[key]) for key in _QUANTIZATION_KEYS if quantization.get(key))
    decoder = config.get("text_config") or config.get("transformer_layer_config") or {}
    return {**config, **decoder, "quantization": scheme}


def resolve_model_shape(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with implied values filled in, or {} if it describes no decoder."""
    hidden_size, num_heads = config.get("hidden_size"), config.get("num_attention_heads")
    if not (isinstance(hidden_size, int) and isinstance(num_heads, int) and num_heads):
        return {}
    shape = {
        "num_key_value_heads": num_heads,
        "head_dim": hidden_size // num_heads,
        "draft_vocab_size": config.get("vocab_size"),
    } | {key: value for key, value in config.items() if value is not None}
    if config.get("use_sliding_window") is False:
        shape["sliding_window"] = None
    return shape
