"""The counter-based random numbers of `reference.noise`, as device functions."""

from __future__ import annotations

import triton
import triton.language as tl

from trtllm_dyndraft.ops.reference.noise import (
    MAX_UNIFORM,
    MIX_32_A,
    MIX_32_B,
    MIX_64_A,
    MIX_64_B,
    STRIDE_32,
    STRIDE_64,
)
from trtllm_dyndraft.ops.sampling_state import NUM_STREAMS, SamplingState
from trtllm_dyndraft.ops.triton.launch import wrap_constants

wrap_constants(globals())


@triton.jit
def fold_in(seed, counters):
    bits = seed.to(tl.uint64) + (counters.to(tl.uint64) + 1) * STRIDE_64
    bits = (bits ^ (bits >> 30)) * MIX_64_A
    bits = (bits ^ (bits >> 27)) * MIX_64_B
    return bits ^ (bits >> 31)


@triton.jit
def derive_seed(
    state: SamplingState, slot, position, STREAM: tl.constexpr, PER_STEP_NOISE: tl.constexpr
):
    seed = fold_in(tl.load(state.seeds + slot), position)
    if PER_STEP_NOISE:
        seed = fold_in(seed, tl.load(state.seq_lens + slot) * NUM_STREAMS + STREAM)
    return seed


@triton.jit
def sample_uniform(seeds):
    return ((seeds >> 12).to(tl.float64) + 0.5) * 2.0**-52


@triton.jit
def sample_gumbel(seed, token_ids, FLOAT64: tl.constexpr):
    if FLOAT64:
        uniforms = sample_uniform(fold_in(seed, token_ids))
        exponentials = -tl.log(1 - uniforms)
    else:
        bits = token_ids.to(tl.uint32) * STRIDE_32 + seed.to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * MIX_32_A + (seed >> 32).to(tl.uint32)
        bits = (bits ^ (bits >> 15)) * MIX_32_B
        bits ^= bits >> 16
        uniforms = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, MAX_UNIFORM)
        # -log(1 - u) is inaccurate for a small u, where its Taylor series is exact to rounding.
        series = uniforms * (1 + uniforms * (1 / 2 + uniforms * (1 / 3 + uniforms * (1 / 4))))
        exponentials = tl.where(uniforms < 1 / 32, series, -tl.log(1 - uniforms))
    return -tl.log(exponentials)
