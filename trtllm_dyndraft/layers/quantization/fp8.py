"""FP8 weights and activations (W8A8) on Hopper."""

from __future__ import annotations

from torch import Tensor

from trtllm_dyndraft.layers.linear_method import TritonLinearMethod
from trtllm_dyndraft.ops.reference.quantization import Fp8Tensor


class Fp8LinearMethod(TritonLinearMethod):
    """E4M3 weights with a scale per output channel, and activations with a scale per token.

    The Triton GEMM handles FP8 at every token count, so the cuBLAS fallback is never taken.
    """

    def __init__(self, weight: Tensor | Fp8Tensor) -> None:
        from trtllm_dyndraft.ops.triton.quantization import quantize_fp8

        super().__init__(*(quantize_fp8(weight) if isinstance(weight, Tensor) else weight)[:2])
