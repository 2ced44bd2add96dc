"""The multi-token prediction (MTP) head, under MiMo's, DeepSeek's or Qwen's tensor names."""

import re
from dataclasses import dataclass

from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.layers.norm import normalize_and_concat
from trtllm_dyndraft.models.config import DecoderConfig
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.draft_head import (
    DraftHead,
    HeadModule,
    infer_layer_options,
    share_lm_head,
)
from trtllm_dyndraft.models.weights import CheckpointWeights, WeightSource, resize_rows

# Tensors that identify a layer type that the embedded engine does not implement.
_UNSUPPORTED_TENSORS = {
    "mlp.gate.weight": "a mixture of experts",
    "self_attn.kv_b_proj.weight": "latent attention",
}


@dataclass(frozen=True, slots=True)
class MtpLayout:
    """The checkpoint names of one module, and how it concatenates its two inputs."""

    prefix: str  # of the decoder layer
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str
    is_state_first: bool = False
    masks_first_token: bool = True  # whether the embedding at position 0 is zeroed


def get_mtp_layouts(index: int, num_target_layers: int) -> dict[str, MtpLayout]:
    """Return the layouts that module `index` may have."""
    mimo, deepseek = f"model.mtp_layers.{index}.", f"model.layers.{num_target_layers + index}."
    return {
        "mimo": MtpLayout(
            prefix=mimo,
            token_norm=f"{mimo}token_layernorm",
            state_norm=f"{mimo}hidden_layernorm",
            projection=f"{mimo}input_proj",
            final_norm=f"{mimo}final_layernorm",
            is_state_first=True,
        ),
        "deepseek": MtpLayout(
            prefix=deepseek,
            token_norm=f"{deepseek}enorm",
            state_norm=f"{deepseek}hnorm",
            projection=f"{deepseek}eh_proj",
            final_norm=f"{deepseek}shared_head.norm",
        ),
        "qwen": MtpLayout(
            prefix=f"mtp.layers.{index}.",
            token_norm="mtp.pre_fc_norm_embedding",
            state_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
            masks_first_token=False,
        ),
    }


class MtpModule(HeadModule):
    """The layer reads a projection of the normed embedding and the normed hidden state."""

    returns_normed_state = True

    def __init__(
        self,
        weights: WeightSource,
        config: DecoderConfig,
        embedding: Tensor,
        max_seq_len: int,
        layout: MtpLayout,
    ) -> None:
        hidden_size, self.layout = config.hidden_size, layout
        super().__init__(weights, layout.prefix, config, embedding, max_seq_len, hidden_size)
        self.token_norm = weights.load_norm(layout.token_norm, hidden_size, config.eps)
        self.state_norm = weights.load_norm(layout.state_norm, hidden_size, config.eps)
        self.projection = weights.load_linear({layout.projection: hidden_size}, 2 * hidden_size)
        self.final_norm = weights.load_norm(layout.final_norm, hidden_size, config.eps)

    def fuse_inputs(
        self, states: Tensor, tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        embedded = ops.gather_rows(self.embedding, tokens)
        if self.layout.masks_first_token:
            embedded.masked_fill_(positions[:, None] == 0, 0)
        inputs, norms = (embedded, states), (self.token_norm, self.state_norm)
        if self.layout.is_state_first:
            inputs, norms = inputs[::-1], norms[::-1]
        residual = self.projection(normalize_and_concat(inputs, norms))
        return self.layer.input_norm(residual), residual


def build_mtp_head(weights: CheckpointWeights, config: DecoderConfig, target: Decoder) -> DraftHead:
    """Build the head, with the target's embedding and LM head where a module has none."""
    raw, vocab_size = weights.checkpoint.config, config.vocab_size
    key = "num_nextn_predict_layers"
    key = key if raw.get(key) else "mtp_num_hidden_layers"
    num_modules = raw.get(key) or 1
    if not isinstance(num_modules, int) or num_modules < 1:
        raise ValueError(f"{weights.checkpoint.name}: {key}={num_modules!r} must be 1 or more")
    layouts = [_find_layout(weights, index, target) for index in range(num_modules)]
    modules, lm_heads = [], [share_lm_head(target, weights.quantize)] * num_modules
    for index, layout in enumerate(layouts):
        name = f"{layout.prefix}embed_tokens.weight"
        embedding = weights.load_or_share(name, target.embedding, vocab_size)
        layer_config = infer_layer_options(config, weights, layout.prefix)
        modules.append(MtpModule(weights, layer_config, embedding, target.max_seq_len, layout))
        if (name := f"{layout.prefix}shared_head.head.weight") in weights.stored_tensors:
            weight = weights.load_tensor(name, vocab_size, config.hidden_size)
            lm_heads[index] = Linear(resize_rows(weight, len(embedding)), quantize=weights.quantize)
        weights.reject_unused(re.escape(layout.prefix))
    return DraftHead(modules, lm_heads, (), config.hidden_size, None)


def _find_layout(weights: CheckpointWeights, index: int, target: Decoder) -> MtpLayout:
    layouts = get_mtp_layouts(index, target.config.num_layers).values()
    for layout in layouts:
        if weights.dummy or f"{layout.prefix}input_layernorm.weight" in weights.stored_tensors:
            for name, layer_type in _UNSUPPORTED_TENSORS.items():
                if layout.prefix + name in weights.stored_tensors:
                    raise ValueError(
                        f"{weights.checkpoint.name}: the MTP layer uses {layer_type} ({name}), "
                        "which the embedded engine does not run. Use engine='trtllm'."
                    )
            return layout
    raise ValueError(
        f"{weights.checkpoint.name} has no MTP module {index}: there is no layer under "
        f"{' or '.join(layout.prefix + '*' for layout in layouts)}. Set speculative_model to an "
        "MTP head, such as one from `trtllm-dyndraft distill`."
    )
