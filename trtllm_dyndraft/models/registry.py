"""The values of `model_type` that the embedded engine runs, and how their layers differ."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ModelFamily:
    """`has_*` holds for every checkpoint. `reads_*` means that the key in config.json decides."""

    transformers_type: str  # selects the config class that supplies the defaults
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    reads_attention_bias: bool = False
    reads_mlp_bias: bool = False
    reads_sliding_window: bool = True


MODEL_FAMILIES = {
    "llama": ModelFamily(
        "llama", reads_attention_bias=True, reads_mlp_bias=True, reads_sliding_window=False
    ),
    "mistral": ModelFamily("mistral"),
    "qwen2": ModelFamily("qwen2", has_qkv_bias=True),
    "qwen3": ModelFamily("qwen3", has_qk_norm=True, reads_attention_bias=True),
    "mimo": ModelFamily("qwen2", has_qkv_bias=True),
}
