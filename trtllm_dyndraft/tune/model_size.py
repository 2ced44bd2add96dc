"""Estimates a model's weight and KV memory from its config."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trtllm_dyndraft.core.model_config import SHAPE_KEYS, read_model_config, resolve_model_shape

logger = logging.getLogger(__name__)

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "nvfp4": 0.5}


@dataclass(frozen=True)
class ModelSize:
    weight_bytes: int
    kv_token_bytes: int
    num_heads: int
    num_kv_heads: int
    max_positions: int


def read_model_size(
    model: str, args: Mapping[str, Any], dequantizes: bool = False
) -> ModelSize | None:
    """Count the parameters on the meta device. On failure, log the cause and return None.

    `dequantizes` means that the engine expands a quantised checkpoint to its dtype.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        stored = read_model_config(model, args.get("revision"))
        # The family's defaults complete the stored config.
        config = AutoConfig.for_model(**stored)
        shape = resolve_model_shape({key: getattr(config, key, None) for key in SHAPE_KEYS})
        stored_dtype = str(config.dtype).removeprefix("torch.")
        value_bytes = _DTYPE_BYTES.get(args.get("dtype", "auto")) or _DTYPE_BYTES.get(
            stored_dtype, 2
        )
        scheme, quantization = stored["quantization"], stored.get("quantization_config") or {}
        linear_bytes = _get_quantized_bytes(scheme or args.get("quantization"), quantization)
        is_embedded = args.get("engine") == "embedded"
        has_kernel = linear_bytes == 1 and not quantization.get("weight_block_size")
        if not linear_bytes or dequantizes or (is_embedded and not has_kernel):
            linear_bytes = value_bytes
        with torch.device("meta"):
            meta_model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        # Quantisation leaves out the embedding and the LM head.
        matrices = meta_model.get_input_embeddings(), meta_model.get_output_embeddings()
        num_unquantized = sum(weight.numel() for weight in {matrix.weight for matrix in matrices})
        num_quantized = meta_model.num_parameters() - num_unquantized

        num_kv_heads = shape["num_key_value_heads"]
        num_kv_values = 2 * num_kv_heads * shape["head_dim"]
        if rank := shape.get("kv_lora_rank"):  # MLA caches one latent for all heads.
            num_kv_heads, num_kv_values = 1, rank + config.qk_rope_head_dim
        kv_dtype = (args.get("kv_cache_config") or {}).get("dtype", "auto")
        # In ModelOpt's scheme, the KV cache's algorithm follows the weights'.
        has_fp8_kv = quantization.get("kv_cache_scheme") or scheme.split()[1:] == ["FP8"]
        if kv_dtype == "auto" and has_fp8_kv and not (dequantizes or is_embedded):
            kv_dtype = "fp8"
        kv_bytes = _DTYPE_BYTES.get(kv_dtype, value_bytes)
        return ModelSize(
            weight_bytes=int(num_quantized * linear_bytes + num_unquantized * value_bytes),
            kv_token_bytes=int(shape["num_hidden_layers"] * num_kv_values * kv_bytes),
            num_heads=shape["num_attention_heads"],
            num_kv_heads=num_kv_heads,
            max_positions=config.max_position_embeddings,
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        logger.warning("The size of %s is unknown: %s", model, str(error).partition("\n")[0])
        return None


def _get_quantized_bytes(scheme: str | None, quantization: Mapping[str, Any]) -> float | None:
    """Return the bytes per weight of the scheme named `scheme`, or None without one."""
    if not scheme:
        return None
    groups = (quantization.get("config_groups") or {}).values()
    bits = quantization.get("bits") or max((g["weights"]["num_bits"] for g in groups), default=0)
    if not bits and (match := re.search(r"(?:fp|int|\bw)(\d)", scheme.lower())):
        bits = int(match[1])
    if not bits:
        raise ValueError(f"its quantisation, {scheme}, states no bits per weight")
    return bits / 8
