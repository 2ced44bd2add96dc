"""Runs a block-parallel head at many anchors of a batch in one forward pass."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from trtllm_dyndraft.distill.batch import PackedBatch
from trtllm_dyndraft.distill.trainable_head import TrainableBlockHead
from trtllm_dyndraft.layers.attention import Attention
from trtllm_dyndraft.ops.reference.kv_cache import apply_rope


def draft_blocks(
    head: TrainableBlockHead, batch: PackedBatch, anchors: Tensor, draft_len: int
) -> Tensor:
    """Return [anchors, draft_len, hidden]: at depth d, the input for token `anchor + d + 1`.

    `anchors` are sorted batch indices. As in the engine, a block attends to itself and to the
    context before its anchor.
    """
    backbone, head_dim = head.backbone, head.config.head_dim
    rows = torch.arange(backbone.config.first_draft_row + draft_len, device=anchors.device)
    anchor_positions = batch.positions[anchors]
    positions = (anchor_positions[:, None] + rows).flatten()
    bounds = anchors.new_tensor([0, *(context.stop for context in batch.contexts)])
    row_counts = (torch.searchsorted(anchors, bounds).diff() * len(rows)).tolist()
    masks = []
    row_anchors = anchor_positions.repeat_interleave(len(rows)).split(row_counts)
    for context, row_anchor in zip(batch.contexts, row_anchors, strict=True):
        is_earlier = torch.arange(len(context), device=anchors.device) < row_anchor[:, None]
        masks.append(torch.cat([is_earlier, row_anchor == row_anchor[:, None]], dim=1))

    def attend(index: int, context_kv: Tensor, layer: Attention, qkv: Tensor) -> Tensor:
        def rotate_heads(x: Tensor, name: str, positions: Tensor) -> Tensor:
            # `layer.qk_norm` is a copy of the initial weights.
            weight = head.weights.get_tensor(f"layers.{index}.self_attn.{name}_norm.weight")
            normed = F.rms_norm(x.float(), (head_dim,), weight, layer.eps).to(x.dtype)
            return apply_rope(normed, layer.cos_sin[positions])

        def prepare_kv(kv: Tensor, positions: Tensor) -> Tensor:
            key, value = kv.unflatten(1, (2, -1, head_dim)).unbind(1)
            return torch.stack([rotate_heads(key, "k", positions), value], dim=1)

        query, block_kv = qkv.tensor_split([head.config.num_heads * head_dim], dim=1)
        outputs = map(
            _attend_in_context,
            rotate_heads(query.unflatten(1, (-1, head_dim)), "q", positions).split(row_counts),
            prepare_kv(context_kv, batch.positions).split(list(map(len, batch.contexts))),
            prepare_kv(block_kv, positions).split(row_counts),
            masks,
        )
        return torch.cat(list(outputs)).flatten(1)

    entries = backbone.project_context(batch.states[:, head.state_indices].flatten(1))
    backends = [partial(attend, index, context_kv) for index, context_kv in enumerate(entries)]
    return backbone.forward(batch.tokens[anchors], draft_len, backends)


def _attend_in_context(query: Tensor, context_kv: Tensor, block_kv: Tensor, mask: Tensor) -> Tensor:
    if not len(query):
        return query
    key, value = torch.cat([context_kv, block_kv]).unbind(1)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return output[0].transpose(0, 1)
