"""The training loop and the loss."""

import math
import random
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trtllm_dyndraft.distill.batch import PackedBatch
from trtllm_dyndraft.distill.blocks import draft_blocks
from trtllm_dyndraft.distill.corpus import FINAL_STATE, TrainingSample
from trtllm_dyndraft.distill.precision import avoid_emulated_matmuls
from trtllm_dyndraft.distill.settings import HeadKind, Recipe
from trtllm_dyndraft.distill.target import FrozenTarget
from trtllm_dyndraft.distill.trainable_head import BLOCK_DRAFT_LEN, HEAD_CLASSES, TrainableBlockHead
from trtllm_dyndraft.distill.unroll import DraftUnroller
from trtllm_dyndraft.models.dflash import MARKOV_W1, MARKOV_W2

MAX_DEPTH = 4  # The number of unrolled draft steps grows from 1 to this.
NUM_CANDIDATES = 2048  # the tokens of the sampled softmax
STATE_LOSS_WEIGHT = 2
BLOCK_ROWS_PER_TOKEN = 2  # sets the number of anchors in a batch
BLOCK_LOSS_DECAY = 4  # The loss at depth d has the weight exp(-d / BLOCK_LOSS_DECAY).
NUM_INIT_TOKENS = 16384  # for the statistics that set the initial weights
WARMUP_STEPS, DECAY_FRACTION = 8, 0.7  # of the learning rate
# Dialogues are short, so every eighth batch concatenates some to train long-range attention.
LONG_CONTEXT_LEN, LONG_CONTEXT_INTERVAL = 2048, 8


def iterate_batches(
    samples: list[TrainingSample], min_tokens: int, seed: int
) -> Iterator[list[TrainingSample]]:
    """Yield batches of at least `min_tokens` tokens indefinitely, reshuffling for each epoch."""
    rng = random.Random(seed)
    batch: list[TrainingSample] = []
    while True:
        for sample in rng.sample(samples, len(samples)):
            batch.append(sample)
            if sum(map(len, batch)) >= min_tokens:
                yield batch
                batch = []


def select_draft_vocabulary(token_counts: Tensor, size: int) -> Tensor:
    """Return the `size` most frequent ids, sorted.

    Among rare tokens, low ids are preferred, because BPE assigns them to frequent text.
    """
    prior = torch.linspace(2, 0, len(token_counts), device=token_counts.device)
    return (token_counts + prior).topk(min(size, len(token_counts))).indices.sort().values


class Trainer:
    """Creates `head`, and trains it on all but the first `prefix_len` tokens of each sample."""

    def __init__(
        self,
        kind: HeadKind,
        target: FrozenTarget,
        samples: list[TrainingSample],
        prefix_len: int,
        max_sample_len: int,
        recipe: Recipe,
    ) -> None:
        self._target, self._samples = target, samples
        self._prefix_len, self._recipe = prefix_len, recipe
        tokens = torch.cat([sample.tokens for sample in samples]).to(target.embedding.device)
        self._num_tokens = len(tokens)
        self._token_counts = tokens.bincount(minlength=len(target.lm_head_weight))
        token_ids = select_draft_vocabulary(self._token_counts, recipe.draft_vocab_size)
        self.head = HEAD_CLASSES[kind](target, LONG_CONTEXT_LEN + max_sample_len, token_ids)

        subset = next(iterate_batches(samples, min(NUM_INIT_TOKENS, len(tokens)), recipe.seed))
        batch = PackedBatch.from_samples(subset, target.embedding)
        is_typical = batch.offsets >= max(prefix_len, 1)  # Position 0 has outlier activations.
        self.head.init_weights(batch.states[is_typical], batch.tokens[is_typical])
        self._state_scale = (batch.states[is_typical, FINAL_STATE].float().var(0) + 1e-6).rsqrt()

        self._parameters = list(self.head.weights.stored_tensors.values())
        matrices: list[Tensor] = []
        other_parameters: list[Tensor] = []  # norm weights and embedding tables
        for name, parameter in self.head.weights.stored_tensors.items():
            is_matrix = parameter.ndim == 2 and name not in (MARKOV_W1, MARKOV_W2)
            (matrices if is_matrix else other_parameters).append(parameter)
        self._optimizers = (
            torch.optim.Muon(
                matrices,
                recipe.learning_rate,
                weight_decay=0.02,
                momentum=0.9,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.AdamW(other_parameters, 2 * recipe.learning_rate, weight_decay=0),
        )

    def run_steps(self, deadline: float) -> Iterator[tuple[float, float]]:
        """Yield the completed fraction of the training, and the loss, after each step.

        Run at least one step, and start no other that is expected to end after `deadline`.
        """
        recipe, progress, num_trained_tokens = self._recipe, 0.0, 0
        start_time = step_start_time = time.monotonic()
        batches = iterate_batches(self._samples, recipe.batch_tokens, recipe.seed)
        for step, samples in enumerate(batches, 1):
            context_len = 0 if step % LONG_CONTEXT_INTERVAL else LONG_CONTEXT_LEN
            batch = PackedBatch.from_samples(samples, self._target.embedding, context_len)
            with self._target.enable_autocast():
                if isinstance(self.head, TrainableBlockHead):
                    # The engine's block has only `draft_len` rows, so alternate steps use fewer.
                    draft_len = BLOCK_DRAFT_LEN if step % 2 else 1 + step // 2 % BLOCK_DRAFT_LEN
                    loss = self._compute_block_loss(self.head, batch, draft_len)
                else:
                    loss = self._compute_chain_loss(batch, depth=1 + int(progress * MAX_DEPTH))
            if not loss.isfinite():
                raise ValueError(
                    f"the loss is {loss.item()} at step {step}: check the target's weights, or "
                    f"reduce learning_rate={recipe.learning_rate}"
                )
            loss.backward()
            self._step_optimizers(min(step / WARMUP_STEPS, 1, (1 - progress) / DECAY_FRACTION))
            num_trained_tokens += len(batch.tokens)
            now = time.monotonic()
            step_s, step_start_time = now - step_start_time, now
            is_last_step = now + step_s >= deadline
            time_fraction = 1 if is_last_step else (now - start_time) / (deadline - start_time)
            progress = max(num_trained_tokens / (recipe.epochs * self._num_tokens), time_fraction)
            yield min(progress, 1), loss.item()
            if progress >= 1:
                return

    def _step_optimizers(self, lr_scale: float) -> None:
        nn.utils.clip_grad_norm_(self._parameters, 1)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = lr_scale * optimizer.defaults["lr"]
            # Muon runs its Newton-Schulz iteration in bfloat16.
            with avoid_emulated_matmuls(self._target.embedding.device, torch.bfloat16):
                optimizer.step()
            optimizer.zero_grad()

    def _compute_chain_loss(self, batch: PackedBatch, depth: int) -> Tensor:
        """Return the cross-entropy to the target's distribution, plus the MSE to its final state.

        A chain ends at its first wrong token, because the verifier would discard the later ones.
        """
        lm_head_weight = self._target.lm_head_weight[self._sample_candidates(batch.tokens)]
        final_states = batch.states[:, FINAL_STATE]
        target_probs = (final_states @ lm_head_weight.T).softmax(-1)
        target_tokens = target_probs.max(-1).indices  # on CPU, several times faster than argmax
        chains = DraftUnroller(self.head, batch)
        loss = torch.zeros((), device=lm_head_weight.device)
        while chains.depth < depth and len(chains.roots):
            output = chains.run_step()
            has_label = batch.num_remaining[chains.roots] >= chains.depth
            has_label &= batch.offsets[chains.roots] >= self._prefix_len
            label_index = (chains.roots + chains.depth) * has_label
            logits = output @ lm_head_weight.T
            cross_entropy = -(logits.log_softmax(-1) * target_probs[label_index]).sum(-1)
            mse = ((output - final_states[label_index]) * self._state_scale).square().mean(-1)
            loss = loss + ((cross_entropy + STATE_LOSS_WEIGHT * mse) * has_label).sum()
            chains.keep_chains(has_label & (logits.max(-1).indices == target_tokens[label_index]))
        return loss / len(batch.tokens)

    def _compute_block_loss(
        self, head: TrainableBlockHead, batch: PackedBatch, draft_len: int
    ) -> Tensor:
        """Return the cross-entropy to the target's distribution, in blocks at random anchors."""
        candidates = self._sample_candidates(batch.tokens)
        anchors = (batch.offsets >= max(self._prefix_len, 1)).nonzero()[:, 0]
        num_anchors = math.ceil(BLOCK_ROWS_PER_TOKEN * len(anchors) / draft_len)
        anchors = anchors[torch.randperm(len(anchors))[:num_anchors].sort().values]
        depths = torch.arange(draft_len, device=anchors.device)
        has_label = depths <= batch.num_remaining[anchors, None]
        parents = (anchors[:, None] + depths) * has_label
        lm_head_weight = self._target.lm_head_weight[candidates]
        target_probs = (batch.states[:, FINAL_STATE] @ lm_head_weight.T).softmax(-1)
        output = draft_blocks(head, batch, anchors, draft_len)
        logits = head.compute_logits(output, batch.tokens[parents], candidates)
        cross_entropy = -(logits.log_softmax(-1) * target_probs[parents]).sum(-1)
        weights = has_label * (-depths / BLOCK_LOSS_DECAY).exp()
        return (cross_entropy * weights).sum() / weights.sum()

    def _sample_candidates(self, tokens: Tensor) -> Tensor:
        """Return the ids for a sampled softmax: `tokens`, and others drawn by frequency.

        A head that matches the target on every such subset matches it on the whole vocabulary.
        """
        priority = (self._token_counts + 0.5) ** 0.75
        priority /= torch.empty_like(priority).exponential_()
        priority[tokens] = math.inf
        return priority.topk(min(NUM_CANDIDATES, len(priority))).indices
