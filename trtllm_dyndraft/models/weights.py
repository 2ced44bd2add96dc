"""Loads a checkpoint's tensors by name onto the device, and validates their shapes."""

import logging
import re
import zlib
from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.layers.norm import RMSNorm
from trtllm_dyndraft.layers.quantization.fp8 import Fp8LinearMethod
from trtllm_dyndraft.models.checkpoint import Checkpoint
from trtllm_dyndraft.models.quantization_config import parse_quantization_scheme
from trtllm_dyndraft.models.quantized_weights import QuantizedWeightReader
from trtllm_dyndraft.ops.reference.quantization import Fp8Tensor, quantize_fp8

logger = logging.getLogger(__name__)

_FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class WeightSource(Protocol):
    """Supplies a module's layers: from a checkpoint for inference, or trainable in `distill`.

    Names are checkpoint names without the `.weight` or `.bias` suffix.
    """

    @property
    def stored_tensors(self) -> Collection[str]:
        """The full names of the tensors that exist."""

    def load_linear(self, out_sizes: dict[str, int], in_size: int, bias: bool = False) -> Linear:
        """Return the linear layers named in `out_sizes`, fused along the output dimension."""

    def load_norm(self, name: str, size: int, eps: float) -> RMSNorm: ...


class CheckpointWeights:
    """With `dummy`, no weight file is read, and each tensor is random, seeded by its name.

    `quantize` permits FP8 for every matrix where that is faster, as for a drafter.
    `convert_to_fp8` rounds the weights of `load_linear` to FP8 on any device.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        dummy: bool,
        quantize: bool,
        convert_to_fp8: bool = False,
    ) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
        self.dummy, self.quantize = dummy, quantize
        self.scheme = parse_quantization_scheme(
            checkpoint.config, checkpoint.read_json("hf_quant_config.json"), checkpoint.name
        )
        weight_format = self.scheme.weight_format
        if convert_to_fp8 and weight_format not in (None, "fp8"):
            raise ValueError(
                f"quantization='fp8' converts 16-bit weights, but {checkpoint.name} is INT4 "
                f"({weight_format}). Leave quantization unset."
            )
        self._converts_to_fp8 = weight_format is None and convert_to_fp8
        self._has_fp8_activations = convert_to_fp8 or self.scheme.activations is not None
        self._warns_of_dequantization = device.type == "cuda"
        self.stored_tensors = {} if dummy else checkpoint.open_tensors()
        self._unused_names = set(self.stored_tensors)
        self.quantized = QuantizedWeightReader(self)

    def load_linear(self, out_sizes: dict[str, int], in_size: int, bias: bool = False) -> Linear:
        biases = {f"{name}.bias": size for name, size in out_sizes.items()}
        fused_bias = self._load_fused(biases) if bias else None
        if (weight := self._load_fp8(out_sizes, in_size)) is None:
            return Linear(self._load_weights(out_sizes, in_size), fused_bias, self.quantize)
        has_kernel = len(weight.scales) == 1 and Fp8LinearMethod.supports_weight(weight)
        if self._has_fp8_activations and has_kernel:
            return Linear(Fp8LinearMethod(weight), fused_bias)
        self._warn_of_dequantization(next(iter(out_sizes)))
        return Linear(weight.dequantize(), fused_bias, self.quantize)

    def load_norm(self, name: str, size: int, eps: float) -> RMSNorm:
        return RMSNorm(self.load_tensor(f"{name}.weight", size), eps)

    def load_tensor(self, name: str, *shape: int) -> Tensor:
        return self._load_fused({name: shape[0]}, *shape[1:])

    def load_or_share(self, name: str, default: Tensor, row_count: int) -> Tensor:
        """Load a matrix stored with `row_count` rows, resized to the shape of `default`.

        Return `default` itself if the matrix is absent or equal to it, which saves memory.
        """
        if name not in self.stored_tensors:
            return default
        matrix = resize_rows(self.load_tensor(name, row_count, default.shape[1]), len(default))
        return default if torch.equal(matrix, default) else matrix

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        """Return a tensor on the host, in its stored dtype."""
        if name not in self.stored_tensors:
            raise ValueError(f"{self.checkpoint.name} lacks the tensor {name}")
        tensor = self.stored_tensors[name]()
        if tensor.shape != shape:
            raise ValueError(
                f"{self.checkpoint.name}: {name} has the shape {list(tensor.shape)}, "
                f"but the model needs {list(shape)}"
            )
        self._unused_names.discard(name)
        return tensor

    def reject_unused(self, pattern: str) -> None:
        """Raise ValueError if an unread tensor matches `pattern`: its computation would be lost."""
        names = [n for n in self._unused_names if re.match(pattern, n) and "rotary_emb" not in n]
        if names:
            raise ValueError(
                f"{self.checkpoint.name} has {len(names)} tensors that its config.json does not "
                f"account for, such as {min(names)}"
            )

    def _load_fp8(self, out_sizes: dict[str, int], in_size: int) -> Fp8Tensor | None:
        """Return the fused layers in FP8, or None if any of them has another format."""
        if self._converts_to_fp8 or (self.dummy and self.scheme.weight_format == "fp8"):
            weight = quantize_fp8(self._load_weights(out_sizes, in_size))
            num_groups = max(in_size // (self.scheme.block_shape[1] or in_size), 1)
            return weight._replace(scales=weight.scales.repeat(num_groups, 1))
        if not all(map(self.quantized.is_fp8, out_sizes)):
            return None
        shards = [self.quantized.read_fp8(name, size, in_size) for name, size in out_sizes.items()]
        values, scales, _ = zip(*shards, strict=True)
        return Fp8Tensor(torch.cat(values), torch.cat(scales, 1).contiguous(), self.dtype)

    def _load_weights(self, out_sizes: dict[str, int], in_size: int) -> Tensor:
        return self._load_fused({f"{n}.weight": size for n, size in out_sizes.items()}, in_size)

    def _warn_of_dequantization(self, layer: str) -> None:
        if self._warns_of_dequantization:
            self._warns_of_dequantization = False
            logger.warning(
                "%s: no kernel supports the format of layers such as %s on this GPU, so they are "
                "dequantised and have the size and the speed of %s",
                self.checkpoint.name,
                layer,
                self.dtype,
            )

    def _load_fused(self, row_counts: dict[str, int], *columns: int) -> Tensor:
        """Return the named tensors, dequantised and concatenated along dimension 0."""
        out = torch.empty(sum(row_counts.values()), *columns, dtype=self.dtype, device=self.device)
        for name, shard in zip(row_counts, out.split(list(row_counts.values())), strict=True):
            layer = name.removesuffix(".weight")
            if self.dummy:
                _init_dummy_tensor(shard, name)
            elif columns and self.quantized.is_fp8(layer):
                shard.copy_(self.quantized.read_fp8(layer, *shard.shape).dequantize())
            elif columns and self.quantized.is_int4(layer):
                self._warn_of_dequantization(layer)
                shard.copy_(self.quantized.dequantize_int4(layer, *shard.shape))
            elif (tensor := self.read_tensor(name, *shard.shape)).dtype in _FLOAT_DTYPES:
                shard.copy_(tensor)
            else:
                raise ValueError(
                    f"{self.checkpoint.name} stores {name} as {tensor.dtype}, which its "
                    "quantization_config does not account for"
                )
        return out


def resize_rows(matrix: Tensor, row_count: int) -> Tensor:
    """Truncate `matrix` to `row_count` rows, or pad it with zeros."""
    if row_count <= len(matrix):
        return matrix[:row_count]
    return functional.pad(matrix, (0, 0, 0, row_count - len(matrix)))


def _init_dummy_tensor(tensor: Tensor, name: str) -> None:
    """Fill `tensor` so that its layer preserves variance, which prevents overflow in 16 bits."""
    if tensor.ndim == 1:
        tensor.fill_(0 if name.endswith(".bias") else 1)
    else:
        generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        bound = (3 / tensor.shape[1]) ** 0.5
        tensor.uniform_(-bound, bound, generator=generator)
