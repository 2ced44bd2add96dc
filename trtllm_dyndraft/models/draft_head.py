"""The base classes of the EAGLE-3 and MTP heads, and the loading code that all heads share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trtllm_dyndraft.layers.attention import AttentionBackend, PagedAttention
from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.layers.norm import RMSNorm
from trtllm_dyndraft.models.checkpoint import Checkpoint
from trtllm_dyndraft.models.config import DecoderConfig, Json, parse_config
from trtllm_dyndraft.models.decoder import Decoder, DecoderLayer, get_projection_sizes
from trtllm_dyndraft.models.weights import CheckpointWeights, WeightSource
from trtllm_dyndraft.ops.metadata import AttentionMetadata

HEAD_FORMAT_VERSION = 1  # the newest supported `dyndraft_format_version`

# Padding changes a vocabulary size by a few percent at most. A larger difference means that the
# head was trained with another tokenizer.
_MAX_VOCAB_PADDING = 0.1


class HeadModule(ABC):
    """A head's decoder layer, for inference and for training. It has no LM head.

    A subclass defines how a hidden state and a token become the layer's input.
    """

    final_norm: RMSNorm
    returns_normed_state: bool  # whether the next draft step reads the output of `final_norm`

    def __init__(
        self,
        weights: WeightSource,
        prefix: str,
        config: DecoderConfig,
        embedding: Tensor,  # [target vocab, hidden]
        max_seq_len: int,
        input_size: int,
    ) -> None:
        self.config, self.embedding = config, embedding
        cos_sin = config.rope.build_cos_sin(max_seq_len, embedding.device)
        # An MTP head's config counts the target's layers, and the module follows the last one.
        sliding_window = config.get_sliding_window(config.num_layers - 1)
        self.layer = DecoderLayer(weights, prefix, config, cos_sin, sliding_window, input_size)
        kv_sizes = get_projection_sizes(prefix, config, "kv")
        self.kv_proj = weights.load_linear(kv_sizes, input_size, config.qkv_bias)

    def combine_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Map the target's [tokens, aux_hidden_size] to the first step's [tokens, hidden]."""
        return aux_hidden_states

    @abstractmethod
    def fuse_inputs(
        self, states: Tensor, tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the attention's normed [tokens, input_size] input, and the residual."""

    def forward(
        self, states: Tensor, tokens: Tensor, positions: Tensor, backend: AttentionBackend
    ) -> tuple[Tensor, Tensor]:
        """Return the next draft step's states, and the LM head's input."""
        x, residual = self.fuse_inputs(states, tokens, positions)
        x, residual = self.layer.forward(x, residual, backend)
        normed, residual = self.final_norm.add_and_normalize(x, residual)
        return normed if self.returns_normed_state else residual, normed


@dataclass(frozen=True, slots=True, eq=False)
class DraftHead:
    """A head for inference. Its KV entry p depends on the target's states at p and on token p + 1.

    `cache` is [modules, pages, page_size, 2, kv_heads, head_dim].
    """

    modules: Sequence[HeadModule]
    lm_heads: Sequence[Linear]  # one for each module
    aux_layer_ids: tuple[int, ...]  # as in `Decoder.forward`; empty for the final normed state
    aux_hidden_size: int
    token_ids: Tensor | None  # [draft vocab] the target's id of each; None for its own vocabulary

    @property
    def config(self) -> DecoderConfig:
        return self.modules[0].config

    @property
    def num_modules(self) -> int:
        return len(self.modules)

    def combine_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        return self.modules[0].combine_hidden_states(aux_hidden_states)

    def write_kv(
        self,
        states: Tensor,
        tokens: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        first_module: int = 0,
    ) -> None:
        """Cache keys and values only. In a module of one layer, they need no attention or MLP."""
        for index, module in enumerate(self.modules[first_module:], first_module):
            x, _ = module.fuse_inputs(states, tokens, metadata.positions)
            module.layer.attention.write_kv(module.kv_proj(x), cache[index], metadata)

    def forward(
        self, states: Tensor, tokens: Tensor, cache: Tensor, metadata: AttentionMetadata, depth: int
    ) -> tuple[Tensor, Tensor]:
        """Run draft step `depth`. Return the next states, and [tokens, draft vocab] logits.

        Later modules cache the same inputs. Steps beyond the last module reuse it.
        """
        index = min(depth, self.num_modules - 1)
        backend = PagedAttention(cache[index], metadata)
        output, normed = self.modules[index].forward(states, tokens, metadata.positions, backend)
        self.write_kv(states, tokens, cache, metadata, first_module=index + 1)
        return output, self.lm_heads[index](normed)


def parse_head_config(raw: Json, checkpoint: Checkpoint, target: Decoder) -> DecoderConfig:
    """Parse a head's flat config, and check that the head has the shape of `target`."""
    version = raw.get("dyndraft_format_version", HEAD_FORMAT_VERSION)
    if version not in range(1, HEAD_FORMAT_VERSION + 1):
        raise ValueError(
            f"{checkpoint.name} has dyndraft_format_version={version!r}, and this release reads "
            f"up to {HEAD_FORMAT_VERSION}. Upgrade trtllm_dyndraft."
        )
    config = parse_config(raw, checkpoint.name, is_head=True)
    expected = [config.vocab_size, raw.get("target_hidden_size") or config.hidden_size]
    actual = list(target.embedding.shape)
    if expected[1] != actual[1] or abs(expected[0] - actual[0]) > _MAX_VOCAB_PADDING * actual[0]:
        raise ValueError(
            f"The head {checkpoint.name} is for a target of [vocab_size, hidden_size] = {expected}"
            f", but {target.checkpoint.name} has {actual}. Use a head trained for this target."
        )
    return config


def infer_layer_options(
    config: DecoderConfig, weights: CheckpointWeights, prefix: str
) -> DecoderConfig:
    """Take biases and q/k norms from the tensors: a head's model_type is often its target's."""
    if weights.dummy:
        return config
    tensor_names = {
        "qkv_bias": "self_attn.q_proj.bias",
        "o_bias": "self_attn.o_proj.bias",
        "mlp_bias": "mlp.down_proj.bias",
        "qk_norm": "self_attn.q_norm.weight",
    }
    return config.model_copy(
        update={
            field: prefix + name in weights.stored_tensors for field, name in tensor_names.items()
        }
    )


def share_lm_head(target: Decoder, quantize: bool, token_ids: Tensor | None = None) -> Linear:
    """Return the target's LM head, or its rows `token_ids`."""
    if token_ids is None and not quantize:
        return target.lm_head
    weight = target.load_lm_head_weight()
    return Linear(weight if token_ids is None else weight[token_ids], quantize=quantize)


class DraftVocabulary:
    """The `size` tokens of a head's `vocab_size` that it drafts, less those the target lacks."""

    def __init__(
        self, weights: CheckpointWeights, size: int, vocab_size: int, target: Decoder
    ) -> None:
        self._weights, self._target = weights, target
        ids = _read_token_ids(weights, size, vocab_size)
        self._is_in_target = ids < target.config.vocab_size  # The head may have more padding.
        ids = ids[self._is_in_target]
        is_identity = torch.equal(ids, torch.arange(target.config.vocab_size))
        self.token_ids = None if is_identity else ids.to(target.device)

    def load_projection(self, name: str, in_size: int) -> Linear:
        """Load a matrix that has one row for each draft token."""
        weight = self._weights.load_tensor(name, len(self._is_in_target), in_size)
        return Linear(weight[self._is_in_target], quantize=self._weights.quantize)

    def load_lm_head(self, hidden_size: int) -> Linear:
        """Load the head's own LM head, or share the target's if the checkpoint has none."""
        name, weights, target = "lm_head.weight", self._weights, self._target
        if name in weights.stored_tensors or hidden_size != target.config.hidden_size:
            return self.load_projection(name, hidden_size)
        return share_lm_head(target, weights.quantize, self.token_ids)


def _read_token_ids(weights: CheckpointWeights, size: int, vocab_size: int) -> Tensor:
    """Return the target's id of each of the `size` draft tokens. `d2t` stores the offsets."""
    if size not in range(1, vocab_size + 1):
        raise ValueError(
            f"{weights.checkpoint.name}: draft_vocab_size={size!r} must be from 1 to "
            f"vocab_size={vocab_size}"
        )
    ids = torch.arange(size)
    if "d2t" in weights.stored_tensors or (size != vocab_size and not weights.dummy):
        ids += weights.read_tensor("d2t", size).long()
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < size:
        raise ValueError(
            f"{weights.checkpoint.name}: d2t must map its {size} draft tokens to different ids "
            f"below vocab_size={vocab_size}"
        )
    return ids
