"""Kernel declaration, device properties and programmatic dependent launch (PDL).

A step is hundreds of short kernels, so launch gaps matter. With PDL (Hopper and later), a kernel
starts while its predecessor still runs, and synchronises with it in `pdl_wait`.

A forward pass begins with `gather_rows`, which launches its dependents only after its own wait. The
later kernels of the pass may therefore read the attention metadata before they wait.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INF = tl.constexpr(float("inf"))


def wrap_constants(module_globals: dict[str, Any]) -> None:
    """Convert the numbers that a module has imported to `tl.constexpr`, for its kernels to read.

    A kernel could also read `module.NAME`, but Triton omits such a value from its cache key.
    """
    numbers = {name: value for name, value in module_globals.items() if type(value) in (int, float)}
    module_globals.update({name: tl.constexpr(value) for name, value in numbers.items()})


def jit_kernel(specialize: str = "") -> Callable[[Callable[..., None]], Any]:
    """Return a `triton.jit` that specialises only on constexprs and the names in `specialize`.

    By default Triton recompiles whenever an integer becomes 1 or a multiple of 16, or a pointer
    changes its alignment, which would stall serving.
    """

    def decorate(function: Callable[..., None]) -> Any:
        unspecialized = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if "constexpr" not in str(parameter.annotation) and name not in specialize.split()
        ]
        return triton.jit(function, do_not_specialize=unspecialized)

    return decorate


# `triton.cdiv` and `triton.next_power_of_2` cost microseconds per call, which slows eager steps.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


@functools.cache
def get_pdl_options(device: torch.device) -> dict[str, bool]:
    """Return the launch options of a kernel that calls `pdl_wait(USE_PDL)`."""
    has_pdl = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"USE_PDL": has_pdl, "launch_pdl": has_pdl}


@functools.cache
def get_num_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 8  # so that the interpreter also takes the split-K and split-KV paths
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def get_shared_memory_per_sm(device: torch.device) -> int:
    """Return the size in bytes."""
    if device.type != "cuda":
        return 1 << 20
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr, launch_dependents: tl.constexpr = True):
    """Wait for the preceding kernel. Call this before any access to non-constant memory."""
    if USE_PDL:
        if launch_dependents:
            gdc_launch_dependents()
        gdc_wait()


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr):
    """Allow the next kernel in the stream to start."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def to_mask(condition):
    """Convert a scalar comparison for use in a block's mask. It compiles to no instruction.

    Triton's interpreter broadcasts a scalar comparison with the dtype of its operands, and since
    3.9 it rejects a mask that is not boolean.
    """
    return tl.where(condition, True, False)


def run_concurrently(tasks: Sequence[Callable[[], object]]) -> None:
    """Run each task on its own thread, so that their kernels compile in parallel, each once."""
    triton.runtime.driver.active.get_current_target()  # Driver initialisation is not thread-safe.
    with (
        ThreadPoolExecutor() as compile_pool,
        triton.AsyncCompileMode(compile_pool),
        ThreadPoolExecutor(len(tasks)) as task_pool,
    ):
        for future in [task_pool.submit(contextvars.copy_context().run, task) for task in tasks]:
            future.result()
