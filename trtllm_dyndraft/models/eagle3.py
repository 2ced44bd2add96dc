"""The EAGLE-3 head."""

from collections.abc import Sequence

from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.layers.norm import normalize_and_concat
from trtllm_dyndraft.models.config import DecoderConfig, Json
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.draft_head import (
    DraftHead,
    DraftVocabulary,
    HeadModule,
    infer_layer_options,
)
from trtllm_dyndraft.models.weights import CheckpointWeights, WeightSource, resize_rows


class Eagle3Module(HeadModule):
    """Attention reads the concatenation of the normed embedding and the normed hidden state.

    `settings` is the flat config. `aux_sizes` has the hidden size of each captured target layer.
    """

    def __init__(
        self,
        weights: WeightSource,
        config: DecoderConfig,
        embedding: Tensor,
        max_seq_len: int,
        settings: Json,
        aux_sizes: Sequence[int],
    ) -> None:
        hidden_size, eps, prefix = config.hidden_size, config.eps, _find_layer_prefix(weights)
        super().__init__(weights, prefix, config, embedding, max_seq_len, 2 * hidden_size)
        self.hidden_norm = weights.load_norm(f"{prefix}hidden_norm", hidden_size, eps)
        self.final_norm = weights.load_norm("norm", hidden_size, eps)
        self.norm_before_residual = settings.get("norm_before_residual", False)
        self.returns_normed_state = any(
            map(settings.get, ("norm_output", "return_hidden_post_norm"))
        )

        self.fc, self.aux_norm = None, None  # One state of the head's own size needs no `fc`.
        if "fc.weight" in weights.stored_tensors or sum(aux_sizes) != hidden_size:
            has_bias = "fc.bias" in weights.stored_tensors
            self.fc = weights.load_linear({"fc": hidden_size}, sum(aux_sizes), has_bias)
        if settings.get("norm_before_fc"):
            self.aux_norm = weights.load_norm("input_norm", sum(aux_sizes), eps)
        self.per_layer_norms = [
            weights.load_norm(f"fc_norm.{index}", size, eps)
            for index, size in enumerate(aux_sizes)
            if settings.get("fc_norm")
        ]

    def combine_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        x = self.aux_norm(aux_hidden_states) if self.aux_norm else aux_hidden_states
        if norms := self.per_layer_norms:
            x = normalize_and_concat([part.contiguous() for part in x.chunk(len(norms), 1)], norms)
        return self.fc(x) if self.fc else x

    def fuse_inputs(
        self, states: Tensor, tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = ops.gather_rows(self.embedding, tokens), states
        x = normalize_and_concat(inputs, (self.layer.input_norm, self.hidden_norm))
        return x, x[:, states.shape[1] :].contiguous() if self.norm_before_residual else states


def build_eagle3_head(
    weights: CheckpointWeights,
    config: DecoderConfig,
    settings: Json,
    target: Decoder,
    aux_layer_ids: tuple[int, ...],
) -> DraftHead:
    """Build the head, with the target's embedding and LM head where the checkpoint has none."""
    hidden_size, target_vocab_size = config.hidden_size, target.config.vocab_size
    can_share, name = hidden_size == target.config.hidden_size, "embed_tokens.weight"
    if can_share:
        embedding = weights.load_or_share(name, target.embedding, config.vocab_size)
    else:
        embedding = weights.load_tensor(name, config.vocab_size, hidden_size)
        embedding = resize_rows(embedding, target_vocab_size)
    config = infer_layer_options(config, weights, _find_layer_prefix(weights))
    aux_sizes = [target.config.hidden_size] * len(aux_layer_ids)
    module = Eagle3Module(weights, config, embedding, target.max_seq_len, settings, aux_sizes)

    draft_vocab_size = settings.get("draft_vocab_size", config.vocab_size)
    vocabulary = DraftVocabulary(weights, draft_vocab_size, config.vocab_size, target)
    lm_head = vocabulary.load_lm_head(hidden_size)
    weights.reject_unused("(?!t2d$)")
    return DraftHead([module], [lm_head], aux_layer_ids, sum(aux_sizes), vocabulary.token_ids)


def read_stored_head_dim(weights: CheckpointWeights, config: DecoderConfig) -> int:
    """Return the head_dim that the query projection implies, for a config without that key."""
    read_tensor = weights.stored_tensors.get(
        f"{_find_layer_prefix(weights)}self_attn.q_proj.weight"
    )
    return len(read_tensor()) // config.num_heads if read_tensor else config.head_dim


def _find_layer_prefix(weights: WeightSource) -> str:
    return "layers.0." if "layers.0.hidden_norm.weight" in weights.stored_tensors else "midlayer."
