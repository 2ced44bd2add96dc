"""Counter-based random numbers: a hash of a request's seed, a position and a token id.

There is no generator state, so a sample depends on neither the batch nor the order of evaluation.
"""

from __future__ import annotations

import numpy as np

from trtllm_dyndraft.ops.sampling_state import NUM_STREAMS, NoiseConfig, SamplingState

# The constants of SplitMix64, and of Chris Wellons' 32-bit hash lowbias32.
STRIDE_64, MIX_64_A, MIX_64_B = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
STRIDE_32, MIX_32_A, MIX_32_B = 0x9E3779B9, 0x7FEB352D, 0x846CA68B
MAX_UNIFORM = 1 - 2.0**-24  # the largest float32 below 1


def fold_in(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Derive a new uint64 seed from each seed and counter."""
    bits = seeds.astype(np.uint64) + (counters.astype(np.uint64) + 1) * STRIDE_64
    bits = (bits ^ (bits >> 30)) * MIX_64_A
    bits = (bits ^ (bits >> 27)) * MIX_64_B
    return bits ^ (bits >> 31)


def derive_seeds(
    state: SamplingState, slots: np.ndarray, positions: np.ndarray, stream: int, noise: NoiseConfig
) -> np.ndarray:
    """Return the seed of the token that follows each position."""
    seeds = fold_in(state.seeds.numpy()[slots], positions)
    if noise.per_step:
        return fold_in(seeds, state.seq_lens.numpy()[slots] * NUM_STREAMS + stream)
    return seeds


def sample_uniform(seeds: np.ndarray) -> np.ndarray:
    """Return one float64 in the open interval (0, 1) for each seed."""
    return ((seeds >> 12).astype(np.float64) + 0.5) * 2.0**-52


def sample_gumbel(seeds: np.ndarray, token_ids: np.ndarray, float64: bool) -> np.ndarray:
    """Return [seeds, tokens] Gumbel noise: -log(-log(1 - u)) for a uniform u.

    Large values come from u near 0, where floats are dense, so the upper tail is not truncated.
    """
    seeds = seeds[:, None]
    if float64:
        uniforms = sample_uniform(fold_in(seeds, token_ids))
    else:
        bits = token_ids.astype(np.uint32) * STRIDE_32 + seeds.astype(np.uint32)
        bits ^= bits >> 16
        bits *= MIX_32_A
        bits += (seeds >> 32).astype(np.uint32)
        bits ^= bits >> 15
        bits *= MIX_32_B
        bits ^= bits >> 16
        uniforms = ((bits.astype(np.float32) + 0.5) * 2.0**-32).clip(0, MAX_UNIFORM)
    return -np.log(-np.log1p(-uniforms))


def sample_categorical(logits: np.ndarray, seeds: np.ndarray, float64: bool) -> np.ndarray:
    """Sample from the softmax of each row by the Gumbel-max trick: argmax(logits + noise)."""
    token_ids = np.flatnonzero((logits > -np.inf).any(0))  # Only these tokens need noise.
    if len(token_ids) < logits.shape[1]:
        logits = logits.take(token_ids, 1)
    return token_ids[(logits + sample_gumbel(seeds, token_ids, float64)).argmax(1)]
