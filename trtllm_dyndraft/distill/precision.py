"""Keeps 16-bit matrix multiplications off CPUs that have no instructions for them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MATMULS = {F.linear, F.scaled_dot_product_attention, Tensor.matmul, torch.matmul, torch.addmm}


class _Float32Matmuls(TorchFunctionMode):
    """Multiplies in float32, and returns the dtype of the first operand."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _MATMULS:
            return func(*args, **kwargs)
        result = func(
            *map(_upcast_argument, args),
            **{name: _upcast_argument(v) for name, v in kwargs.items()},
        )
        return result.to(args[0].dtype)


def _upcast_argument(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def has_native_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Return False where torch would emulate `dtype`, many times slower than float32."""
    if device.type != "cpu" or dtype.itemsize > 2:
        return True
    capabilities = torch.cpu.get_capabilities()
    return (
        dtype == torch.bfloat16
        and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def avoid_emulated_matmuls(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context in which tensors stay in `dtype`, but multiply in float32 if faster."""
    return nullcontext() if has_native_matmul(device, dtype) else _Float32Matmuls()
