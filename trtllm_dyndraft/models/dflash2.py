"""The two modules that DFlash 2 adds to DFlash."""

from collections.abc import Callable

import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.models.dflash_config import DFlashConfig
from trtllm_dyndraft.models.weights import CheckpointWeights, resize_rows

type LevelScorer = Callable[[int, Tensor], Tensor]
"""Maps a depth and [requests, beam_width] parents to [requests, beam_width, draft vocab] logits."""


class DynamicConvolution:
    """Causal convolutions along a block, before and after a sublayer, with per-row kernels."""

    def __init__(
        self, weights: CheckpointWeights, name: str, hidden_size: int, config: DFlashConfig
    ) -> None:
        num_taps, num_groups = config.conv_kernel_size, hidden_size // config.conv_group_size
        base_kernel = weights.load_tensor(f"{name}.base_kernel", 2, num_taps, hidden_size)
        self._base_kernel = base_kernel.view(2, num_taps, num_groups, -1)
        self._kernel_projection = weights.load_linear(
            {f"{name}.kernel_projection": 2 * num_taps * num_groups}, hidden_size
        )

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor], block_len: int) -> Tensor:
        """Return the convolved output of `sublayer` on the convolved [tokens, hidden] `x`."""
        offsets = self._kernel_projection(x).view(-1, block_len, *self._base_kernel.shape[:3], 1)
        input_kernel, output_kernel = (self._base_kernel + offsets).flatten(-2).unbind(2)
        out = sublayer(_convolve_blocks(x, input_kernel))
        out = out.sum(0).to(x.dtype) if out.ndim == 3 else out  # split-K partial sums
        return _convolve_blocks(out, output_kernel)


def _convolve_blocks(x: Tensor, kernel: Tensor) -> Tensor:
    """Convolve [tokens, hidden] by [blocks, block_len, taps, hidden], with zeros before a block."""
    num_blocks, block_len, num_taps, _ = kernel.shape
    blocks = x.view(num_blocks, block_len, -1)
    out = blocks * kernel[:, :, 0]
    for tap in range(1, min(num_taps, block_len)):
        out[:, tap:].addcmul_(blocks[:, :-tap], kernel[:, tap:, tap])
    return out.flatten(0, 1)


class CandidateSelector:
    """Rescores each row's `selector_top_k` tokens given their parent, and excludes all others."""

    def __init__(
        self,
        weights: CheckpointWeights,
        config: DFlashConfig,
        hidden_size: int,
        vocab_size: int,
        target_vocab_size: int,
    ) -> None:
        self._top_k, rank = min(config.selector_top_k, vocab_size), config.selector_rank
        self._predecessors, self._successors = (
            resize_rows(weights.load_tensor(name, vocab_size, rank), target_vocab_size)
            for name in (f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor"))
        )
        self._hidden_projection = weights.load_linear(
            {"candidate_selector.hidden_projection": rank}, hidden_size
        )

    def create_scorer(self, hidden: Tensor, logits: Tensor) -> LevelScorer:
        """`hidden` is [depths * requests, hidden], and `logits` is [depths, requests, vocab]."""
        top_logits, candidates = logits[:, :, None].topk(self._top_k, sorted=False)
        projected = self._hidden_projection(hidden).view(*top_logits.shape[:3], -1)
        keys = (self._successors[candidates[:, :, 0]] * projected).mT

        def score_level(depth: int, parents: Tensor) -> Tensor:
            queries = ops.gather_rows(self._predecessors, parents.flatten())
            scores = top_logits[depth].baddbmm(queries.view(*parents.shape, -1), keys[depth])
            out = logits.new_full((*parents.shape, logits.shape[2]), -torch.inf)
            return out.scatter_(2, candidates[depth].expand_as(scores), scores)

        return score_level
