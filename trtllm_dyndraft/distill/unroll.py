"""Drafts from every token of a batch in parallel, with teacher forcing (training-time test)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trtllm_dyndraft.distill.batch import PackedBatch
from trtllm_dyndraft.distill.trainable_head import TrainableHead
from trtllm_dyndraft.layers.attention import Attention
from trtllm_dyndraft.ops.reference.kv_cache import apply_rope


class DraftUnroller:
    """One draft chain for each batch index in `roots`.

    As in the engine, a chain attends to the first step's keys up to its root, and to its own keys.
    """

    def __init__(self, head: TrainableHead, batch: PackedBatch) -> None:
        self._module, self._batch = head.module, batch
        aux_hidden_states = batch.states[:, head.state_indices].flatten(1)
        self._states = head.module.combine_hidden_states(aux_hidden_states)
        self._context_kv: list[Tensor] = []  # per context: [tokens, 2, kv_heads, head_dim]
        self._chain_kv: list[Tensor] = []  # per later step: [chains, 2, kv_heads, head_dim]
        self.roots = torch.arange(len(batch.tokens), device=batch.tokens.device)
        self.depth = 0

    def run_step(self) -> Tensor:
        """Increment `depth`, and return the LM head's input for the tokens `roots + depth + 1`."""
        self.depth += 1
        # Past the end of its sample, a chain reads another sample's tokens. Callers mask it out.
        tokens = self._batch.tokens.roll(-self.depth)[self.roots]
        self._states, output = self._module.forward(
            self._states, tokens, self._get_positions(), self._compute_attention
        )
        return output

    def keep_chains(self, mask: Tensor) -> None:
        self.roots, self._states = self.roots[mask], self._states[mask]
        self._chain_kv = [kv[mask] for kv in self._chain_kv]

    def _get_positions(self) -> Tensor:
        return self._batch.positions[self.roots] + self.depth - 1

    def _compute_attention(self, layer: Attention, qkv: Tensor) -> Tensor:
        """Implement `AttentionBackend`, for a layer without q/k norms or a sliding window."""
        config, cos_sin = self._module.config, layer.cos_sin[self._get_positions()]
        head_counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        query, key, value = qkv.unflatten(1, (-1, config.head_dim)).split(head_counts, dim=1)
        query, kv = apply_rope(query, cos_sin), torch.stack([apply_rope(key, cos_sin), value], 1)
        bounds = self.roots.new_tensor([0, *(context.stop for context in self._batch.contexts)])
        chain_counts = torch.searchsorted(self.roots, bounds).diff().tolist()
        if self.depth == 1:
            self._context_kv = list(kv.split(chain_counts))
        else:
            self._chain_kv.append(kv)
        per_chain = (self._batch.positions[self.roots], query, *self._chain_kv)
        per_context = (x.split(chain_counts) for x in per_chain)
        return torch.cat(list(map(_attend_in_context, self._context_kv, *per_context))).flatten(1)


def _attend_in_context(
    context_kv: Tensor, root_positions: Tensor, query: Tensor, *chain_kv: Tensor
) -> Tensor:
    mask, roots = None, root_positions[:, None]
    if chain_kv:
        is_before_root = torch.arange(len(context_kv), device=roots.device) <= roots
        mask = torch.cat([is_before_root, *[root_positions == roots] * len(chain_kv)], dim=1)
    key, value = torch.cat([context_kv, *chain_kv]).unbind(1)
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, enable_gqa=True
    )
    return output[0].transpose(0, 1)
