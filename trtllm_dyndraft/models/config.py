"""Reads a decoder's config.json through transformers, and rejects unsupported settings."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from trtllm_dyndraft.layers.rope import RopeConfig, compute_rope_config
from trtllm_dyndraft.models.registry import MODEL_FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

type Json = dict[str, Any]

_LAYER_TYPES = ("full_attention", "sliding_attention")

# The keys that transformers receives, so that an invalid unrelated key cannot fail a load.
_SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "sliding_window",
)
_OPTIONAL_KEYS = (  # For these, null selects the default.
    "head_dim",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
    "tie_word_embeddings",
)

# Keys that change the computation, each with its only supported value. Null means unset.
_SUPPORTED_VALUES: Json = {
    "hidden_act": "silu",
    "is_causal": True,
    "rope_interleaved": False,
    "use_mrope": False,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
    # in an EAGLE-3 head's eagle_config
    "eh_proj_before_attn": False,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
}


class DecoderConfig(BaseModel):
    """The shape of a target, or of a head's layers. Aliases are the keys of config.json."""

    model_config = ConfigDict(frozen=True)

    model_type: str
    num_layers: PositiveInt = Field(alias="num_hidden_layers")
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt = Field(alias="num_attention_heads")
    num_kv_heads: PositiveInt = Field(alias="num_key_value_heads")
    head_dim: PositiveInt = Field(multiple_of=2)
    vocab_size: PositiveInt
    max_positions: PositiveInt = Field(alias="max_position_embeddings")
    sliding_window: PositiveInt | None
    sliding_layers: tuple[int, ...]  # the indices of the layers that use sliding_window
    rope: RopeConfig
    eps: PositiveFloat = Field(alias="rms_norm_eps")
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tie_word_embeddings: bool
    eos_token_ids: frozenset[int] = frozenset()

    def get_sliding_window(self, layer_index: int) -> int | None:
        return self.sliding_window if layer_index in self.sliding_layers else None


def parse_config(raw: Json, name: str, *, is_head: bool = False) -> DecoderConfig:
    """Validate the config.json of a model or a draft head. `name` identifies it in errors."""
    model_type = raw.get("model_type")
    if str(model_type) not in MODEL_FAMILIES:
        raise ValueError(
            f"{name} has model_type {model_type!r}, and the embedded engine runs only "
            f"{', '.join(MODEL_FAMILIES)}. Use engine='trtllm' for other models."
        )
    for key, value in _SUPPORTED_VALUES.items():
        if raw.get(key) not in (None, value):
            raise ValueError(
                f"{name} sets {key}={raw[key]!r}, which the embedded engine does not implement. "
                "Use a checkpoint without it, or engine='trtllm'."
            )
    try:
        config = DecoderConfig.model_validate(_resolve_fields(raw, is_head))
    except Exception as error:  # transformers raises many exception types for an invalid value.
        raise ValueError(
            f"The embedded engine cannot run {name}/config.json: {format_error(error)}"
        ) from error
    if config.num_heads % config.num_kv_heads:
        raise ValueError(
            f"{name}: num_key_value_heads={config.num_kv_heads} must divide "
            f"num_attention_heads={config.num_heads}"
        )
    return config


def _resolve_fields(raw: Json, is_head: bool) -> Json:
    """Return the fields of a `DecoderConfig`, with the defaults of the model type."""
    family, config = MODEL_FAMILIES[raw["model_type"]], _build_transformers_config(raw, is_head)
    rope_key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    rope = compute_rope_config(config, rope_key)
    # transformers' Llama model has no sliding window, but Llama heads are trained with one.
    sliding_layers = _find_sliding_layers(config) if is_head or family.reads_sliding_window else ()
    attention_bias = family.reads_attention_bias and config.attention_bias
    return vars(config) | {
        "model_type": raw["model_type"],
        "head_dim": getattr(config, "head_dim", None)
        or config.hidden_size // config.num_attention_heads,
        "max_position_embeddings": rope.max_positions,
        "sliding_window": config.sliding_window if sliding_layers else None,
        "sliding_layers": sliding_layers,
        "rope": rope,
        "qkv_bias": attention_bias or family.has_qkv_bias,
        "o_bias": attention_bias,
        "mlp_bias": family.reads_mlp_bias and config.mlp_bias,
        "qk_norm": family.has_qk_norm,
        "eos_token_ids": raw.get("eos_token_ids", ()),
    }


def _build_transformers_config(raw: Json, is_head: bool) -> PreTrainedConfig:
    """Use only transformers' built-in classes, so that a checkpoint's own code never runs."""
    from transformers import AutoConfig

    values = {key: raw[key] for key in _SHAPE_KEYS if key in raw}
    values |= {key: copy.deepcopy(raw[key]) for key in _OPTIONAL_KEYS if raw.get(key) is not None}
    for key in values.keys() & {"rope_scaling", "rope_parameters"}:
        if not isinstance(values[key], dict):
            raise ValueError(f"{key}={values[key]!r} has the wrong type: expected an object")
        values[key] = {
            parameter: value
            for parameter, value in values[key].items()
            if value is not None or parameter in ("factor", "truncate")
        }
    if is_head:  # A head's config is often an edited copy of its target's.
        values.setdefault("num_key_value_heads", None)
        if "layer_types" in values:
            values["layer_types"] = values["layer_types"][: values.get("num_hidden_layers")]
    for layer_type in values.get("layer_types", ()):
        if layer_type not in _LAYER_TYPES:
            raise ValueError(f"layer_types has {layer_type!r}, which is not one of {_LAYER_TYPES}")

    model_type = MODEL_FAMILIES[raw["model_type"]].transformers_type
    if model_type == "mistral" and "layer_types" in values:  # as in AutoConfig.from_pretrained
        model_type = "ministral"
        values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    return AutoConfig.for_model(model_type, **values)


def _find_sliding_layers(config: PreTrainedConfig) -> tuple[int, ...]:
    is_enabled = getattr(config, "use_sliding_window", True)
    if not is_enabled or getattr(config, "sliding_window", None) is None:
        return ()
    layer_types = getattr(config, "layer_types", None)
    return tuple(
        index
        for index in range(config.num_hidden_layers)
        if layer_types is None or layer_types[index] == "sliding_attention"
    )


def format_error(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split())
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}={problem['input']!r} ({problem['msg'].lower()})"
        for problem in error.errors()
    )
