"""The device memory of one model's paged KV cache."""

from __future__ import annotations

import math

import torch
from torch import Tensor


class PagedKVCache:
    """Its size per token is known before `allocate_tensor`, so the engine can budget for it.

    Page 0 is the null page: unmapped page table entries point to it, and it stays zero.
    """

    tensor: Tensor  # [layers, 1 + num_pages, page_size, 2, kv_heads, head_dim]

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._num_layers, self._token_shape = num_layers, (2, num_kv_heads, head_dim)
        self._dtype, self._device = dtype, device
        self.bytes_per_token = num_layers * math.prod(self._token_shape) * dtype.itemsize

    def allocate_tensor(self, num_pages: int, page_size: int) -> None:
        """Allocate the null page and `num_pages` more."""
        shape = (self._num_layers, 1 + num_pages, page_size, *self._token_shape)
        self.tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        # On a CPU, a page that is never written takes no physical memory.
        self.tensor[:, : None if self.tensor.is_cuda else 1] = 0

    def init_pages(self, pages: list[int]) -> None:
        """Prepare newly mapped pages. CPU attention reads whole pages, so they must be finite."""
        if not self.tensor.is_cuda:
            self.tensor.index_fill_(1, torch.tensor(pages), 0)
