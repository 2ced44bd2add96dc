"""`rope_and_cache` on every back end, against rotations of complex numbers."""

import pytest
import torch

from trtllm_dyndraft.ops.metadata import AttentionMetadata

PAGE_SIZE = 16


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"], indirect=True)
@pytest.mark.parametrize("num_heads", [0, 6, 40])
@pytest.mark.parametrize("has_qk_norm", [False, True])
def test_rope_and_cache_writes_every_token_except_padding(backend, num_heads, has_qk_norm):
    torch.manual_seed(0)
    device, head_dim, num_kv_heads = backend.device, 24, 2
    slots, positions = torch.tensor([0, 0, 1, 1]), torch.tensor([5, 20, 0, 7])
    cache_index = torch.tensor([5, 21, -1, 0])
    page_table = torch.tensor([[2, 1], [3, 0]], dtype=torch.int32)
    qkv = torch.randn(4, num_heads + 2 * num_kv_heads, head_dim)
    angles, qk_norm = torch.rand(32, head_dim // 2) * 6, torch.rand(2, head_dim)
    cache = torch.zeros(4, PAGE_SIZE, 2, num_kv_heads, head_dim, device=device)
    queries = backend.import_module("kv_cache").rope_and_cache(
        qkv.flatten(1).to(device, copy=True),
        torch.cat([angles.cos(), angles.sin()], 1).to(device),
        cache,
        AttentionMetadata(*(x.to(device) for x in (page_table, slots, positions, cache_index))),
        qk_norm.to(device) if has_qk_norm else None,
        1e-6,
    )

    def rotate_heads(x, norm_weight):
        if has_qk_norm:
            x = torch.nn.functional.rms_norm(x, (head_dim,), norm_weight, 1e-6)
        rotated = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[positions, None])
        return torch.cat([rotated.real, rotated.imag], -1)

    q, k, v = qkv.split([num_heads, num_kv_heads, num_kv_heads], 1)
    expected = torch.zeros(cache.shape)
    expected[[2, 1, 3], [5, 5, 0]] = torch.stack([rotate_heads(k, qk_norm[1]), v], 1)[[0, 1, 3]]
    torch.testing.assert_close(queries.cpu(), rotate_heads(q, qk_norm[0]))
    torch.testing.assert_close(cache.cpu(), expected)
