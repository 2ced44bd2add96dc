"""Dispatches each op to a back end, by the device of its first argument.

- `ops.reference` defines the op. It reads like the formula and is the oracle in tests.
- `ops.cpu` has a tuned version where the reference would be slower. Otherwise the CPU runs the
  reference.
- `ops.triton` runs on CUDA, and has the reference's module and function name.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor


@functools.cache
def get_triton_op[Op: Callable[..., Any]](reference: Op) -> Op:
    """Import the Triton implementation on first use, because a CPU-only host may lack Triton."""
    module = importlib.import_module(reference.__module__.replace(".reference.", ".triton."))
    return cast(Op, getattr(module, reference.__name__))


def register_op[Op: Callable[..., Any]](reference: Op, cpu: Op | None = None) -> Op:
    """Return the dispatching op. Its `__wrapped__` attribute is `reference`."""
    cpu_op = cpu or reference

    @functools.wraps(reference)
    def dispatch_op(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (get_triton_op(reference) if tensor.is_cuda else cpu_op)(tensor, *args, **kwargs)

    return cast(Op, dispatch_op)
