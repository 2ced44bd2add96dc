"""The decoder of every family in `registry`, over a packed batch of tokens."""

import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.layers.attention import Attention, AttentionBackend, PagedAttention
from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.layers.mlp import GatedMLP
from trtllm_dyndraft.models.config import DecoderConfig
from trtllm_dyndraft.models.weights import CheckpointWeights, WeightSource, resize_rows
from trtllm_dyndraft.ops.metadata import AttentionMetadata

EMBEDDING_LAYER_ID = -1  # In `aux_layer_ids`, it selects the input of layer 0.


class DecoderLayer:
    """Attention and an MLP, in a target or in a draft head.

    The caller applies `input_norm`, so that it can fuse it with the previous residual addition.
    """

    def __init__(
        self,
        weights: WeightSource,
        prefix: str,
        config: DecoderConfig,
        cos_sin: Tensor,
        sliding_window: int | None,
        input_size: int,
    ) -> None:
        hidden_size, head_dim, eps = config.hidden_size, config.head_dim, config.eps
        self.input_norm = weights.load_norm(f"{prefix}input_layernorm", hidden_size, eps)
        qk_norm = None
        if config.qk_norm:
            norms = [weights.load_norm(f"{prefix}self_attn.{x}_norm", head_dim, eps) for x in "qk"]
            qk_norm = torch.stack([norm.weight for norm in norms])
        self.attention = Attention(
            weights.load_linear(get_projection_sizes(prefix, config), input_size, config.qkv_bias),
            weights.load_linear(
                {f"{prefix}self_attn.o_proj": hidden_size},
                config.num_heads * head_dim,
                config.o_bias,
            ),
            cos_sin,
            qk_norm,
            eps,
            # A window that covers every position needs no masking.
            sliding_window if (sliding_window or 0) < len(cos_sin) else None,
        )
        self.mlp_norm = weights.load_norm(f"{prefix}post_attention_layernorm", hidden_size, eps)
        gate_up_sizes = {f"{prefix}mlp.{x}_proj": config.intermediate_size for x in ("gate", "up")}
        self.mlp = GatedMLP(
            weights.load_linear(gate_up_sizes, hidden_size, config.mlp_bias),
            weights.load_linear(
                {f"{prefix}mlp.down_proj": hidden_size}, config.intermediate_size, config.mlp_bias
            ),
        )

    def forward(
        self, x: Tensor, residual: Tensor, backend: AttentionBackend
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual, whose sum is the layer's output."""
        x = self.attention.forward(x, backend)
        if x.shape[-2] < residual.shape[0]:  # See `PagedAttention.num_outputs`.
            residual = residual[: x.shape[-2]]
        x, residual = self.mlp_norm.add_and_normalize(x, residual)
        return self.mlp.forward(x), residual


def get_projection_sizes(prefix: str, config: DecoderConfig, names: str = "qkv") -> dict[str, int]:
    """Return the checkpoint name and the output size of each attention projection in `names`."""
    head_counts = {"q": config.num_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
    return {f"{prefix}self_attn.{x}_proj": head_counts[x] * config.head_dim for x in names}


class Decoder:
    """A target, or a draft model for a target with `target_vocab_size` token ids."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: CheckpointWeights,
        max_seq_len: int,
        target_vocab_size: int,
    ) -> None:
        self.config, self.checkpoint, self.max_seq_len = config, weights.checkpoint, max_seq_len
        self._weights, self.dtype, self.device = weights, weights.dtype, weights.device
        hidden_size = config.hidden_size
        self.embedding = resize_rows(
            weights.load_tensor("model.embed_tokens.weight", config.vocab_size, hidden_size),
            target_vocab_size,
        )
        self.lm_head = Linear(self.load_lm_head_weight(), quantize=weights.quantize)
        cos_sin = config.rope.build_cos_sin(max_seq_len, self.device)
        windows = map(config.get_sliding_window, range(config.num_layers))
        self.layers = [
            DecoderLayer(weights, f"model.layers.{index}.", config, cos_sin, window, hidden_size)
            for index, window in enumerate(windows)
        ]
        for index in range(config.num_layers):  # The KV cache is not quantised, so only validate.
            weights.quantized.read_kv_scales(f"model.layers.{index}.self_attn")
        final_norm = weights.load_norm("model.norm", hidden_size, config.eps)
        self._norms = [*(layer.input_norm for layer in self.layers), final_norm]
        layer_ids = "|".join(map(str, range(config.num_layers)))  # Later layers are MTP modules.
        weights.reject_unused(rf"model\.layers\.({layer_ids})\.|lm_head\.")

    def load_lm_head_weight(self) -> Tensor:
        """Return [vocab, hidden]. An untied matrix is reloaded, because `lm_head` may repack it."""
        name, vocab_size = "lm_head.weight", self.config.vocab_size
        if self.config.tie_word_embeddings or name in self._weights.stored_tensors:
            weight = self._weights.load_or_share(name, self.embedding, vocab_size)
        else:  # dummy weights, or else an error that names the missing tensor
            weight = self._weights.load_tensor(name, vocab_size, self.config.hidden_size)
        # A draft model has logits only for the token ids that it and its target both have.
        return weight[: min(vocab_size, len(self.embedding))]

    def forward(
        self,
        tokens: Tensor,  # [tokens]
        cache: Tensor,  # [layers, pages, page_size, 2, kv_heads, head_dim]
        metadata: AttentionMetadata,
        aux_layer_ids: tuple[int, ...] = (),
        num_outputs: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the final normed states, and the concatenated outputs of `aux_layer_ids`.

        In `aux_layer_ids`, -1 is the embedding layer and `num_layers` is the final norm.

        With `num_outputs`, only the tokens of the first query group need a final state, so the
        others skip the last layer after their KV is cached.
        """
        residual = ops.gather_rows(self.embedding, tokens)
        x = self._norms[0](residual)
        aux_states = x.new_empty(len(x), len(aux_layer_ids), x.shape[1])
        columns = {layer_id: aux_states[:, i] for i, layer_id in enumerate(aux_layer_ids)}
        if EMBEDDING_LAYER_ID in columns:
            columns[EMBEDDING_LAYER_ID].copy_(residual)
        for index, layer in enumerate(self.layers):
            may_skip = layer is self.layers[-1] and max(columns, default=-1) < index
            backend = PagedAttention(cache[index], metadata, num_outputs if may_skip else None)
            x, residual = layer.forward(x, residual, backend)
            x, residual = self._norms[index + 1].add_and_normalize(x, residual, columns.get(index))
        if len(self.layers) in columns:
            columns[len(self.layers)].copy_(x)
        for column, layer_id in enumerate(aux_layer_ids):
            if layer_id in aux_layer_ids[column + 1 :]:  # A shallow target may repeat a layer.
                aux_states[:, column] = columns[layer_id]
        return x, aux_states.flatten(1)
