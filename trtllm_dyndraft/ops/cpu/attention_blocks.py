"""Partitions a forward pass's attention into dense blocks whose memory is linear in the context."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.metadata import MASK_WORD_BITS, AttentionMetadata, QueryGroup

MAX_BATCHED_QUERIES = 64  # a causal request with more queries is tiled instead of batched
MAX_TILE_QUERIES = 1024  # each tile skips the keys that are masked for all of its queries
MAX_PADDED_SCORES = 2048  # the query-key pairs that cost as much as the calls of another block
MAX_BATCHED_KEYS = 4096  # so that the gathered keys and values stay in the CPU cache


@dataclass(slots=True)
class AttentionBlock:
    """One dense attention problem: queries of one or more requests, and their KV pages."""

    pages: Tensor  # [requests * pages]
    query_rows: Tensor  # [requests * heads * queries] indices into [tokens * heads]
    output_rows: Tensor  # `query_rows`, but tokens * heads for padding
    bias: Tensor  # [requests, 1, queries or heads_per_kv * queries, keys] 0 or -inf


class AttentionBlockBuilder:
    def __init__(
        self,
        queries: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        sliding_window: int | None,
    ) -> None:
        self._num_tokens, self._num_heads, _ = queries.shape
        _, self._page_size, _, self._num_kv_heads, _ = cache.shape
        self._dtype, self._sliding_window = queries.dtype, sliding_window
        self._groups, self._page_table = metadata.groups, metadata.page_table.numpy()

    def build_blocks(self) -> Iterator[AttentionBlock]:
        for group in self._groups:
            sizes = []
            lengths = zip(group.query_len.tolist(), group.num_past.tolist(), strict=True)
            for request, (query_len, num_past) in enumerate(lengths):
                if group.masks is None and group.is_causal and query_len > MAX_BATCHED_QUERIES:
                    for start in range(0, query_len, MAX_TILE_QUERIES):
                        end = min(start + MAX_TILE_QUERIES, query_len)
                        yield self._build_causal_tile(group, request, start, end)
                elif query_len:
                    kv_len = num_past + query_len - self._get_kv_start(num_past)
                    sizes.append((query_len, kv_len, request))
            for requests in _batch_by_size(sizes):
                yield self._build_padded_batch(group, requests)

    def _get_kv_start(self, position: int) -> int:
        """Return the start of the first page in the sliding window of a query at `position`."""
        if self._sliding_window is None:
            return 0
        return max(position + 1 - self._sliding_window, 0) // self._page_size * self._page_size

    def _build_causal_tile(
        self, group: QueryGroup, request: int, start: int, end: int
    ) -> AttentionBlock:
        """Build the block of one request's queries from `start` to `end`, in reverse order.

        In that order the bias depends only on row + column, so it is a strided view of a vector.
        """
        num_past = int(group.num_past[request]) + group.num_prior_draft_keys
        kv_start, kv_end = self._get_kv_start(num_past + start), num_past + end
        slot, page_size = int(group.slots[request]), self._page_size
        pages = self._page_table[slot, kv_start // page_size : -(-kv_end // page_size)]
        num_queries, num_keys = end - start, len(pages) * page_size
        distances = kv_end - 1 - kv_start - np.arange(num_queries + num_keys - 1)
        is_visible = distances >= 0
        if self._sliding_window is not None:
            is_visible &= distances < self._sliding_window
        tokens = int(group.query_start[request]) + torch.arange(end - 1, start - 1, -1)
        rows = (tokens * self._num_heads + torch.arange(self._num_heads)[:, None]).flatten()
        bias = self._build_bias(is_visible).as_strided((1, 1, num_queries, num_keys), (0, 0, 1, 1))
        return AttentionBlock(torch.from_numpy(pages), rows, rows, bias)

    def _build_padded_batch(self, group: QueryGroup, requests: list[int]) -> AttentionBlock:
        """Pad `requests` to one size, and stack the query heads of each KV head as rows."""
        num_heads, page_size = self._num_heads, self._page_size
        slots, query_start, query_len, num_past = (
            tensor.numpy()[requests, None]
            for tensor in (group.slots, group.query_start, group.query_len, group.num_past)
        )
        kv_start = np.array([[self._get_kv_start(n)] for n in num_past.ravel().tolist()])
        max_kv_len = int((num_past + query_len - kv_start).max()) + group.num_prior_draft_keys
        num_pages, padded_query = -(-max_kv_len // page_size), np.arange(query_len.max())
        query = np.minimum(padded_query, query_len - 1)  # Padding repeats the last query.
        offset = (np.arange(num_pages * page_size) + (kv_start - num_past))[:, None]
        is_visible = offset <= query[:, :, None] + group.num_prior_draft_keys
        if group.masks is not None:
            words = group.masks.numpy()[query_start + query].view(np.uint8)
            bits = np.unpackbits(words, axis=-1, bitorder="little").view(bool)
            bit_index = offset.clip(0, group.masks.shape[1] * MASK_WORD_BITS - 1)
            is_visible &= (offset < 0) | np.take_along_axis(bits, bit_index, -1)
        if self._sliding_window is not None:  # Exactly one key is visible for each position.
            is_visible &= (
                is_visible[..., ::-1].cumsum(-1, np.int32)[..., ::-1] <= self._sliding_window
            )
        if not group.is_causal:
            key = offset - group.num_prior_draft_keys  # the index of the key's own query
            is_visible |= (key > query[:, :, None]) & (key < query_len[:, :, None])

        rows = (query_start + query)[:, None] * num_heads + np.arange(num_heads)[:, None]
        is_valid = (padded_query < query_len)[:, None]
        output_rows = np.where(is_valid, rows, self._num_tokens * num_heads)
        columns = kv_start // page_size + np.arange(num_pages)
        pages = self._page_table[slots, np.minimum(columns, self._page_table.shape[1] - 1)]
        bias = self._build_bias(is_visible).repeat(1, num_heads // self._num_kv_heads, 1)
        return AttentionBlock(
            pages=torch.from_numpy(pages.ravel()),
            query_rows=torch.from_numpy(rows.ravel()),
            output_rows=torch.from_numpy(output_rows.ravel()),
            bias=bias[:, None],
        )

    def _build_bias(self, is_visible: np.ndarray) -> Tensor:
        bias = np.where(is_visible, np.float32(0), np.float32("-inf"))
        return torch.from_numpy(bias).to(self._dtype)


def _batch_by_size(sizes: list[tuple[int, int, int]]) -> list[list[int]]:
    """Partition (query_len, kv_len, request) entries into batches that need little padding."""
    batches: list[list[int]] = []
    max_kv_len = num_scores = 0
    for query_len, kv_len, request in sorted(sizes):
        max_kv_len, num_scores = max(max_kv_len, kv_len), num_scores + query_len * kv_len
        num_keys = (len(batches[-1]) + 1) * max_kv_len if batches else 0
        num_padded_scores = num_keys * query_len - num_scores
        if batches and num_keys <= MAX_BATCHED_KEYS and num_padded_scores <= MAX_PADDED_SCORES:
            batches[-1].append(request)
        else:
            batches.append([request])
            max_kv_len, num_scores = kv_len, query_len * kv_len
    return batches
