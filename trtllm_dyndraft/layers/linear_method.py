"""The `LinearMethod` interface, and its implementations for unquantised weights."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from trtllm_dyndraft import ops
from trtllm_dyndraft.ops.reference.quantization import Fp8Tensor


class LinearMethod(ABC):
    """Holds an [N, K] weight in one format, and multiplies [tokens, K] inputs by it."""

    @abstractmethod
    def apply(self, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`. `out` is a contiguous buffer that the result may use."""

    def apply_gated(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `silu_and_mul` of the result of `apply`."""
        return ops.silu_and_mul(self.apply(x, bias))

    def apply_split_k(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return the result of `apply`, or [split_k, tokens, N] partial sums of it."""
        return self.apply(x, bias)


class UnquantizedLinearMethod(LinearMethod):
    """Torch's GEMM, which is cuBLAS on CUDA."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def apply(self, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        return functional.linear(x, self.weight, bias, out=out)  # type: ignore[call-arg]


class TritonLinearMethod(UnquantizedLinearMethod):
    """The Triton GEMM for small token counts, and cuBLAS where that is faster."""

    def __init__(self, weight: Tensor, weight_scales: Tensor | None = None) -> None:
        from trtllm_dyndraft.ops.triton.gemm import gemm  # A CPU-only host may lack Triton.

        self.weight, self.weight_scales, self._gemm = weight, weight_scales, gemm

    @staticmethod
    def supports_weight(weight: Tensor | Fp8Tensor) -> bool:
        """Require Hopper, for which the kernel is tuned, and 16-byte aligned rows even in FP8."""
        values = weight if isinstance(weight, Tensor) else weight.values
        return (
            values.is_cuda
            and weight.dtype.itemsize == 2
            and values.shape[1] % 16 == 0
            and torch.cuda.get_device_capability(values.device)[0] == 9
        )

    def apply(self, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        result = self._gemm(x, self.weight, self.weight_scales, bias, "plain", out)
        return super().apply(x, bias, out) if result is None else result[0]

    def apply_gated(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result = self._gemm(x, self.weight, self.weight_scales, bias, "gated")
        return ops.silu_and_mul(super().apply(x, bias)) if result is None else result[0]

    def apply_split_k(self, x: Tensor, bias: Tensor | None) -> Tensor:
        result = self._gemm(x, self.weight, self.weight_scales, bias, "split_k")
        return super().apply(x, bias) if result is None else result


class OneDnnLinearMethod(LinearMethod):
    """A CPU weight prepacked in oneDNN's layout, which is twice as fast at small token counts."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    @staticmethod
    def supports_weight(weight: Tensor) -> bool:
        if weight.is_cuda or not torch.backends.mkldnn.is_available():
            return False
        if weight.dtype == torch.bfloat16:
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return weight.dtype == torch.float32

    def apply(self, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, bias, "none", [], "")
