"""The noise is Gumbel-distributed, independent across seeds, and the same in Triton."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from scipy import stats

from trtllm_dyndraft.ops.reference import noise as reference
from trtllm_dyndraft.ops.triton.noise import fold_in, sample_gumbel

both_precisions = pytest.mark.parametrize("float64", [False, True])


def make_consecutive_seeds(count):
    return reference.fold_in(np.zeros(count, np.int64), np.arange(count))


@both_precisions
def test_noise_has_the_gumbel_distribution(float64):
    noise = reference.sample_gumbel(make_consecutive_seeds(200), np.arange(1000), float64)
    assert noise.dtype == (np.float64 if float64 else np.float32)
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 1e-3


@both_precisions
@pytest.mark.parametrize("gap", [1, 2, 256, 65_536])
def test_every_order_of_nearby_tokens_is_equally_likely(float64, gap):
    noise = reference.sample_gumbel(make_consecutive_seeds(200_000), np.arange(4) * gap, float64)
    orders = np.unique(noise.argsort(1) @ 4 ** np.arange(4), return_counts=True)[1]
    assert len(orders) == 24
    assert stats.chisquare(orders).pvalue > 1e-3


def test_argmaxes_at_consecutive_positions_are_independent():
    argmaxes = reference.sample_gumbel(
        make_consecutive_seeds(100_000), np.arange(16), False
    ).argmax(1)
    assert stats.chisquare(np.bincount(argmaxes[::2] * 16 + argmaxes[1::2])).pvalue > 1e-3


def test_maximum_over_a_large_vocabulary_has_the_gumbel_distribution():
    token_ids = np.arange(128_256)
    maxima = [
        reference.sample_gumbel(seed, token_ids, False).max()
        for seed in make_consecutive_seeds(400)[:, None]
    ]
    assert stats.kstest(maxima - np.log(len(token_ids)), "gumbel_r").pvalue > 1e-3


@triton.jit
def write_noise_kernel(seeds, out, SIZE: tl.constexpr, FLOAT64: tl.constexpr):
    index, token_ids = tl.program_id(0), tl.arange(0, SIZE)
    seed = fold_in(tl.load(seeds + index), index)
    tl.store(out + index * SIZE + token_ids, sample_gumbel(seed, token_ids, FLOAT64))


@both_precisions
def test_kernel_noise_matches_reference(device, float64):
    seeds = torch.tensor([0, -1, 2**63 - 1, -(2**63)])
    out = torch.empty(4, 4096, dtype=torch.float64 if float64 else torch.float32, device=device)

    write_noise_kernel[(4,)](seeds.to(device), out, 4096, float64)

    expected = reference.sample_gumbel(
        reference.fold_in(seeds.numpy(), np.arange(4)), np.arange(4096), float64
    )
    np.testing.assert_allclose(out.cpu(), expected, rtol=0, atol=1e-12 if float64 else 1e-5)
