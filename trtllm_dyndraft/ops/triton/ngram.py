"""N-gram drafting: prompt lookup in a request's own tokens."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor

from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.triton.launch import jit_kernel, to_mask


def find_ngram_match(
    token_table: Tensor,
    requests: DecodeBatch,
    num_tokens: int,
    min_len: int,
    max_len: int,
    use_oldest: bool,
) -> tuple[Tensor, Tensor]:
    tokens = requests.slots.new_empty(len(requests), num_tokens)
    lengths = requests.slots.new_empty(len(requests))
    _find_ngram_match_kernel[(len(requests),)](
        token_table, token_table.stride(0), requests.slots, requests.num_past, requests.max_depth,
        tokens, num_tokens, lengths, min_len, max_len, int(use_oldest), BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return tokens, lengths


@jit_kernel()
def _find_ngram_match_kernel(
    token_table, table_stride, slots, num_past, max_depth,
    tokens, num_tokens, lengths, min_len, max_len, use_oldest, BLOCK: tl.constexpr,
):  # fmt: skip
    request, lane = tl.program_id(0), tl.arange(0, BLOCK)
    sequence = token_table + tl.load(slots + request) * table_stride
    root = tl.where(tl.load(max_depth + request) > 0, tl.load(num_past + request), 0).to(tl.int32)
    best_len, best_end = 0, 0
    for block_start in range(0, root, BLOCK):
        end = block_start + lane
        is_match, length, match_end = end < root, 0, 0
        match_lane = 0
        while (match_lane >= 0) & (length < max_len):
            is_match &= end >= length
            is_match &= tl.load(sequence + end - length, is_match) == tl.load(
                sequence + root - length
            )
            match_lane = tl.max(
                tl.where(is_match, tl.where(use_oldest != 0, BLOCK - 1 - lane, lane), -1)
            )
            if match_lane >= 0:
                length += 1
                match_end = block_start + tl.where(
                    use_oldest != 0, BLOCK - 1 - match_lane, match_lane
                )
        if length + 1 - use_oldest > best_len:
            best_len, best_end = length, match_end
    has_match = to_mask(best_len >= min_len)
    tl.store(lengths + request, tl.where(has_match, best_len, 0))
    for output_start in range(0, num_tokens, BLOCK):
        offset = output_start + lane
        source = sequence + best_end + 1 + offset % tl.maximum(root - best_end, 1)
        token = tl.load(source, has_match & (offset < num_tokens), other=0)
        tl.store(tokens + request * num_tokens + offset, token, offset < num_tokens)
