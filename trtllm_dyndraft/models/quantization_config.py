"""Parses the quantisation config of each supported tool, and rejects every other scheme."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt

from trtllm_dyndraft.models.config import Json, format_error

type BlockShape = tuple[int | None, int | None]
"""The rows and the columns of an [N, K] weight that share a scale. None stands for all of them."""

_PER_TENSOR, _PER_CHANNEL = (None, None), (1, None)
_LOWERCASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


@dataclass(frozen=True)
class QuantizationScheme:
    """How a checkpoint stores its quantised layers. The tensors tell which layers those are."""

    weight_format: Literal["fp8", "awq", "gptq", "gptq_v2", "pack-quantized"] | None = None
    block_shape: BlockShape = _PER_TENSOR
    scale_name: str = "weight_scale"
    is_symmetric: bool = True
    has_activation_order: bool = False
    activations: Literal["static", "dynamic"] | None = None  # None: they are not quantised.
    requires_kv_scales: bool = False


class _ModelOptConfig(BaseModel):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN"] | None
    kv_cache_quant_algo: Literal["FP8"] | None = None
    kv_cache_scheme: _KvCacheArgs | Literal["FP8"] | None = None  # its name in config.json

    def to_scheme(self) -> QuantizationScheme:
        return {
            "FP8": QuantizationScheme("fp8", activations="static"),
            "FP8_PER_CHANNEL_PER_TOKEN": QuantizationScheme(
                "fp8", _PER_CHANNEL, activations="dynamic"
            ),
            None: QuantizationScheme(),
        }[self.quant_algo]


class _Fp8Config(BaseModel):
    """Qwen's and DeepSeek's block-wise scales, or AutoFP8's per-tensor scales."""

    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    kv_cache_scheme: Literal["static"] | None = None

    def to_scheme(self) -> QuantizationScheme:
        return QuantizationScheme(
            "fp8",
            self.weight_block_size or _PER_TENSOR,
            "weight_scale_inv" if self.weight_block_size else "weight_scale",
            activations=self.activation_scheme,
            requires_kv_scales=bool(self.kv_cache_scheme),
        )


class _Int4Config(BaseModel):
    bits: Literal[4]
    group_size: PositiveInt | Literal[-1] = 128

    @property
    def block_shape(self) -> BlockShape:
        return _PER_CHANNEL if self.group_size == -1 else (1, self.group_size)


class _AwqConfig(_Int4Config):
    version: Annotated[Literal["gemm"], _LOWERCASE] = Field(
        "gemm", validation_alias=AliasChoices("version", "format")
    )
    zero_point: Literal[True] = True

    def to_scheme(self) -> QuantizationScheme:
        return QuantizationScheme("awq", self.block_shape, "scales")


class _GptqConfig(_Int4Config):
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    desc_act: bool = False
    is_marlin_format: Literal[False] = False
    rotation: None = None

    def to_scheme(self) -> QuantizationScheme:
        return QuantizationScheme(
            self.checkpoint_format, self.block_shape, "scales", has_activation_order=self.desc_act
        )


class _Fp8Args(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]
    symmetric: Literal[True] = True
    dynamic: bool = False


class _KvCacheArgs(_Fp8Args):
    strategy: Literal["tensor"] | None = None


class _WeightArgs(BaseModel):
    type: Literal["float", "int"]
    num_bits: int
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Any = None


class _ConfigGroup(BaseModel):
    weights: _WeightArgs
    input_activations: _Fp8Args | None = None
    output_activations: None = None


class _SparsityConfig(BaseModel):
    format: Literal["dense"] = "dense"


class _CompressedTensorsConfig(BaseModel):
    format: Literal["float-quantized", "naive-quantized", "pack-quantized", "dense"]
    config_groups: dict[str, _ConfigGroup] = {}
    kv_cache_scheme: _KvCacheArgs | None = None
    sparsity_config: _SparsityConfig | None = None
    transform_config: Json | None = Field(None, max_length=0)

    def to_scheme(self) -> QuantizationScheme:
        schemes = set(map(self._convert_group, self.config_groups.values()))
        if len(schemes) > 1:
            raise ValueError(f"config_groups {list(self.config_groups)} have different schemes")
        return replace(
            schemes.pop() if schemes else QuantizationScheme(),
            requires_kv_scales=bool(self.kv_cache_scheme and not self.kv_cache_scheme.dynamic),
        )

    def _convert_group(self, group: _ConfigGroup) -> QuantizationScheme:
        weights, inputs = group.weights, group.input_activations
        block_shape = {
            "tensor": _PER_TENSOR,
            "channel": _PER_CHANNEL,
            "group": (1, weights.group_size),
            "block": weights.block_structure or _PER_TENSOR,
        }[weights.strategy]
        match weights.type, weights.num_bits, self.format:
            case "float", 8, "float-quantized" | "naive-quantized" if weights.symmetric:
                if inputs is None:
                    return QuantizationScheme("fp8", block_shape)
                return QuantizationScheme(
                    "fp8", block_shape, activations="dynamic" if inputs.dynamic else "static"
                )
            case "int", 4, "pack-quantized" if inputs is None:
                return QuantizationScheme(
                    "pack-quantized",
                    block_shape,
                    is_symmetric=weights.symmetric,
                    has_activation_order=weights.actorder in (True, "group", "dynamic"),
                )
        raise ValueError(
            f"format={self.format!r} with weights=({weights}) and input_activations=({inputs})"
        )


_CONFIG_CLASSES: dict[str, Any] = {
    "modelopt": _ModelOptConfig,
    "compressed-tensors": _CompressedTensorsConfig,
    "fp8": _Fp8Config,
    "awq": _AwqConfig,
    "gptq": _GptqConfig,
}


def parse_quantization_scheme(config: Json, modelopt_config: Json, name: str) -> QuantizationScheme:
    """Parse config.json and hf_quant_config.json, which may be {}. Errors mention `name`."""
    source, method = "hf_quant_config.json", "modelopt"
    settings: Any = modelopt_config.get("quantization", modelopt_config)
    if not modelopt_config:
        source = "quantization_config"
        if not (settings := config.get(source) or config.get("compression_config")):
            return QuantizationScheme()
        method = str(settings.get("quant_method") if isinstance(settings, dict) else None).lower()
    try:
        if method not in _CONFIG_CLASSES:
            raise ValueError(f"quant_method={method!r} is not one of {list(_CONFIG_CLASSES)}")
        scheme: QuantizationScheme = _CONFIG_CLASSES[method].model_validate(settings).to_scheme()
    except ValueError as error:
        raise ValueError(
            f"The embedded engine does not support the {source} of {name}: {format_error(error)}. "
            "Use a checkpoint in FP8, INT4 or 16 bits, or engine='trtllm'."
        ) from None
    return scheme
