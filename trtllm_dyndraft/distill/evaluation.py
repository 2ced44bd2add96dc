"""Measures a head's acceptance length on recorded samples."""

import time

import torch
from torch import Tensor

from trtllm_dyndraft.distill.batch import PackedBatch
from trtllm_dyndraft.distill.blocks import draft_blocks
from trtllm_dyndraft.distill.corpus import TrainingSample
from trtllm_dyndraft.distill.trainable_head import TrainableBlockHead, TrainableHead
from trtllm_dyndraft.distill.unroll import DraftUnroller

DRAFT_LEN = 3


def measure_acceptance_length(
    head: TrainableHead, samples: list[TrainingSample], prefix_len: int, deadline: float
) -> float:
    """Return the tokens per step with which speculative decoding would generate `samples`.

    Evaluate at least one sample, and start no other after `deadline`.
    """
    num_tokens = num_steps = 0
    for sample in samples:
        num_accepted = _count_accepted_tokens(head, sample).tolist()
        root = max(prefix_len - 1, 0)
        while root + 2 < len(sample):
            num_emitted = min(num_accepted[root] + 1, len(sample) - root - 2)
            root, num_tokens = root + num_emitted, num_tokens + num_emitted
            num_steps += 1
        if time.monotonic() >= deadline:
            break
    return num_tokens / max(num_steps, 1)


@torch.no_grad()
def _count_accepted_tokens(head: TrainableHead, sample: TrainingSample) -> Tensor:
    """Return, for each root, how many greedy draft tokens equal the sample's tokens."""
    batch = PackedBatch.from_samples([sample], head.target.embedding)
    lm_head_weight = head.target.lm_head_weight[head.token_ids]
    num_accepted = torch.zeros_like(batch.tokens)
    with head.target.enable_autocast():
        if isinstance(head, TrainableBlockHead):
            return _count_accepted_in_blocks(head, batch)
        chains = DraftUnroller(head, batch)
        while chains.depth < DRAFT_LEN and len(chains.roots):
            draft_tokens = head.token_ids[(chains.run_step() @ lm_head_weight.T).max(-1).indices]
            labels = batch.tokens.roll(-chains.depth - 1)[chains.roots]
            has_label = batch.num_remaining[chains.roots] > chains.depth
            chains.keep_chains(has_label & (draft_tokens == labels))
            num_accepted[chains.roots] += 1
    return num_accepted


def _count_accepted_in_blocks(head: TrainableBlockHead, batch: PackedBatch) -> Tensor:
    """The block of root i is anchored at token i + 1, the last one that a chain from i reads."""
    is_accepted = []
    for depth, output in enumerate(draft_blocks(head, batch, batch.offsets, DRAFT_LEN).unbind(1)):
        logits = head.compute_logits(output, batch.tokens.roll(-depth), head.token_ids)
        is_correct = head.token_ids[logits.max(-1).indices] == batch.tokens.roll(-depth - 1)
        is_accepted.append(is_correct & (batch.num_remaining > depth))
    return torch.stack(is_accepted).cumprod(0).sum(0)[1:]
