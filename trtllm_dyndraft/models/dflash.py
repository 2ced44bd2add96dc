"""Block-parallel heads (DFlash, DFlash 2 and DSpark), which draft a block in one forward pass.

A block is the anchor, which is the root of the draft tree, followed by mask tokens. It attends to
itself and to the context: one KV entry per earlier position, computed from the target's states.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional

from trtllm_dyndraft import ops
from trtllm_dyndraft.layers.attention import AttentionBackend, PagedAttention
from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.models.checkpoint import Checkpoint
from trtllm_dyndraft.models.config import DecoderConfig
from trtllm_dyndraft.models.decoder import Decoder, DecoderLayer, get_projection_sizes
from trtllm_dyndraft.models.dflash2 import CandidateSelector, DynamicConvolution, LevelScorer
from trtllm_dyndraft.models.dflash_config import (
    DFlashConfig,
    flatten_dflash_config,
    parse_dflash_config,
)
from trtllm_dyndraft.models.draft_head import (
    DraftVocabulary,
    infer_layer_options,
    parse_head_config,
)
from trtllm_dyndraft.models.weights import CheckpointWeights, WeightSource, resize_rows
from trtllm_dyndraft.ops.metadata import AttentionMetadata

MARKOV_W1, MARKOV_W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"


class DFlashBackbone:
    """The head's decoder layers, for inference and for training. It has no LM head."""

    def __init__(
        self,
        weights: WeightSource,
        layer_config: DecoderConfig,
        config: DFlashConfig,
        embedding: Tensor,  # [target vocab, hidden]
        max_seq_len: int,
        convolutions: Sequence[Sequence[DynamicConvolution]] = (),  # per layer: attention, MLP
    ) -> None:
        self.layer_config, self.config = layer_config, config
        self._embedding, self._convolutions = embedding, convolutions
        hidden_size, eps = layer_config.hidden_size, layer_config.eps
        self.aux_hidden_size = len(config.target_layer_ids) * hidden_size
        self._fc = weights.load_linear({"fc": hidden_size}, self.aux_hidden_size)
        self._hidden_norm = weights.load_norm("hidden_norm", hidden_size, eps)
        cos_sin = layer_config.rope.build_cos_sin(max_seq_len, embedding.device)
        self.layers, self._kv_projs = [], []
        for index in range(layer_config.num_layers):
            prefix, window = f"layers.{index}.", layer_config.get_sliding_window(index)
            kv_sizes = get_projection_sizes(prefix, layer_config, "kv")
            self._kv_projs.append(weights.load_linear(kv_sizes, hidden_size, layer_config.qkv_bias))
            self.layers.append(
                DecoderLayer(weights, prefix, layer_config, cos_sin, window, hidden_size)
            )
        final_norm = weights.load_norm("norm", hidden_size, eps)
        self._norms = [*(layer.input_norm for layer in self.layers), final_norm]

    def project_context(self, aux_hidden_states: Tensor) -> list[Tensor]:
        """Return each layer's [tokens, k + v] context entries, before the key norm and RoPE."""
        context = self._hidden_norm(self._fc(aux_hidden_states))
        return [kv_proj(context) for kv_proj in self._kv_projs]

    def forward(
        self, anchors: Tensor, draft_len: int, backends: Sequence[AttentionBackend]
    ) -> Tensor:
        """Return [blocks, draft_len, hidden]: the LM head's input for each draft token.

        The block of each token in `anchors` has `config.first_draft_row + draft_len` rows.
        """
        config = self.config
        block_len = config.first_draft_row + draft_len
        tokens = functional.pad(anchors[:, None], (0, block_len - 1), value=config.mask_token_id)
        residual = ops.gather_rows(self._embedding, tokens.flatten())
        if config.input_embedding_scale != 1:
            residual = residual * config.input_embedding_scale
        x = self._norms[0](residual)
        for index, (layer, backend) in enumerate(zip(self.layers, backends, strict=True)):
            if self._convolutions:
                attention_conv, mlp_conv = self._convolutions[index]
                attend = partial(layer.attention.forward, backend=backend)
                x = attention_conv.forward(x, attend, block_len)
                x, residual = layer.mlp_norm.add_and_normalize(x, residual)
                x = mlp_conv.forward(x, layer.mlp.forward, block_len)
            else:
                x, residual = layer.forward(x, residual, backend)
            x, residual = self._norms[index + 1].add_and_normalize(x, residual)
        return x.view(len(anchors), block_len, -1)[:, config.first_draft_row :]


@dataclass(frozen=True, slots=True, eq=False)
class MarkovHead:
    """DSpark's low-rank bigram model, whose logits are added to the block's."""

    embedding: Tensor  # [target vocab, rank]
    projection: Linear  # to the draft vocabulary

    def create_scorer(self, hidden: Tensor, logits: Tensor) -> LevelScorer:
        def score_level(depth: int, parents: Tensor) -> Tensor:
            bias = self.projection(ops.gather_rows(self.embedding, parents.flatten()))
            return bias.view(*parents.shape, -1).add_(logits[depth, :, None])

        return score_level


@dataclass(frozen=True, slots=True, eq=False)
class DFlashHead:
    """A head for inference. Its KV entry p depends only on the target's states at p.

    `cache` is [layers, pages, page_size, 2, kv_heads, head_dim].
    """

    backbone: DFlashBackbone
    lm_head: Linear
    token_ids: Tensor | None  # [draft vocab] the target's id of each; None for its own vocabulary
    sequential_head: MarkovHead | CandidateSelector | None  # conditions a row on its parent token

    def write_kv(
        self, aux_hidden_states: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> None:
        entries = self.backbone.project_context(aux_hidden_states)
        for layer, kv, layer_cache in zip(self.backbone.layers, entries, cache, strict=True):
            layer.attention.write_kv(kv, layer_cache, metadata)

    def forward(
        self, anchors: Tensor, draft_len: int, cache: Tensor, metadata: AttentionMetadata
    ) -> LevelScorer:
        """Run one block for each token of `anchors`. `metadata` has one causal query group."""
        config, layer_config = self.backbone.config, self.backbone.layer_config
        groups = (replace(metadata.groups[0], is_causal=False),)
        non_causal_metadata, backends = replace(metadata, groups=groups, memo={}), []
        for index, layer_cache in enumerate(cache):
            is_sliding = index in layer_config.sliding_layers
            is_causal = is_sliding if config.is_causal is None else config.is_causal
            backends.append(
                PagedAttention(layer_cache, metadata if is_causal else non_causal_metadata)
            )
        hidden = self.backbone.forward(anchors, draft_len, backends)
        hidden = hidden.transpose(0, 1).contiguous().flatten(0, 1)  # A depth's rows are adjacent.
        logits = self.lm_head(hidden).view(draft_len, len(anchors), -1)
        if config.output_multiplier != 1:
            logits.mul_(config.output_multiplier)
        if cap := config.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        if self.sequential_head:
            return self.sequential_head.create_scorer(hidden, logits)
        return lambda depth, parents: logits[depth, :, None].expand(*parents.shape, -1).contiguous()


def load_dflash_head(
    source: str | Path,
    target: Decoder,
    *,
    dummy: bool,
    quantize: bool,
    overrides: Mapping[str, Any] | None = None,
) -> DFlashHead:
    """Load a head of any of the three kinds. `overrides` replaces fields of its `DFlashConfig`."""
    checkpoint, target_vocab_size = Checkpoint(source), target.config.vocab_size
    settings = flatten_dflash_config(checkpoint.config, checkpoint.name, target.config.num_layers)
    settings |= overrides or {}
    layer_config = parse_head_config(settings | {"is_causal": None}, checkpoint, target)
    config = parse_dflash_config(settings, checkpoint.name, layer_config, target.config)
    weights = CheckpointWeights(checkpoint, target.dtype, target.device, dummy, quantize)
    layer_config = infer_layer_options(layer_config, weights, "layers.0.")
    layer_config = layer_config.model_copy(update={"qk_norm": True})  # for any model_type
    hidden_size, vocab_size = layer_config.hidden_size, layer_config.vocab_size
    vocabulary = DraftVocabulary(weights, config.draft_vocab_size or vocab_size, vocab_size, target)

    sequential_head: MarkovHead | CandidateSelector | None = None
    convolutions = []
    if config.is_dflash2:
        if config.draft_vocab_size not in (None, vocab_size):
            raise ValueError(
                f"{checkpoint.name}: draft_vocab_size={config.draft_vocab_size} must equal "
                f"vocab_size={vocab_size} in DFlash 2"
            )
        sequential_head = CandidateSelector(
            weights, config, hidden_size, vocab_size, target_vocab_size
        )
        convolutions = [
            [
                DynamicConvolution(weights, f"layers.{index}.{name}_conv", hidden_size, config)
                for name in ("attention", "mlp")
            ]
            for index in range(layer_config.num_layers)
        ]
    elif rank := config.markov_rank:
        sequential_head = MarkovHead(
            resize_rows(weights.load_tensor(MARKOV_W1, vocab_size, rank), target_vocab_size),
            vocabulary.load_projection(MARKOV_W2, rank),
        )
    embedding = weights.load_or_share("embed_tokens.weight", target.embedding, vocab_size)
    backbone = DFlashBackbone(
        weights, layer_config, config, embedding, target.max_seq_len, convolutions
    )
    lm_head = vocabulary.load_lm_head(hidden_size)
    optional_names = ["t2d$", "confidence_head", "verifier_"]  # The last are for training.
    if "markov_rank" in (overrides or ()):
        optional_names.append("markov_head")
    weights.reject_unused(f"(?!{'|'.join(optional_names)})")
    return DFlashHead(backbone, lm_head, vocabulary.token_ids, sequential_head)
