"""The linear layer, and the selection of its `LinearMethod`."""

from __future__ import annotations

import os

from torch import Tensor

from trtllm_dyndraft.layers.linear_method import (
    LinearMethod,
    OneDnnLinearMethod,
    TritonLinearMethod,
    UnquantizedLinearMethod,
)
from trtllm_dyndraft.layers.quantization.fp8 import Fp8LinearMethod


class Linear:
    """Computes `x @ weight.T + bias`.

    `weight` is an [N, K] tensor for `create_linear_method`, or a method that holds its own weight.
    """

    def __init__(
        self, weight: Tensor | LinearMethod, bias: Tensor | None = None, quantize: bool = False
    ) -> None:
        self.method = (
            create_linear_method(weight, quantize) if isinstance(weight, Tensor) else weight
        )
        self.bias = bias

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return [tokens, N]. `out` is a contiguous buffer that the result may use."""
        return self.method.apply(x, self.bias, out)

    def forward_gated(self, x: Tensor) -> Tensor:
        """Return silu(gate) * up, where `weight` stacks the gate and up projections."""
        return self.method.apply_gated(x, self.bias)

    def forward_split_k(self, x: Tensor) -> Tensor:
        """Return [tokens, N], or [split_k, tokens, N] partial sums, for `ops.add_rms_norm`."""
        return self.method.apply_split_k(x, self.bias)


def create_linear_method(weight: Tensor, quantize: bool) -> LinearMethod:
    """Return the fastest method on the device of `weight`. `quantize` permits FP8."""
    if TritonLinearMethod.supports_weight(weight):
        return Fp8LinearMethod(weight) if quantize else TritonLinearMethod(weight)
    if not weight.is_cuda:
        # oneDNN caches up to 1 MB of code per token count and layer shape, in 1,024 entries by
        # default. Torch has no API for the limits, which are read when the caches are first used.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "128")
    if OneDnnLinearMethod.supports_weight(weight):
        return OneDnnLinearMethod(weight)
    return UnquantizedLinearMethod(weight)
