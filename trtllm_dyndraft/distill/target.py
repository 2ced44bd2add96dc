"""What training needs from a target, be it the engine's `Decoder` or a transformers model."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trtllm_dyndraft.distill.corpus import TrainingSample
from trtllm_dyndraft.distill.precision import avoid_emulated_matmuls, has_native_matmul
from trtllm_dyndraft.models.config import Json
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.eagle3_config import get_default_aux_layer_ids
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup

_PAGE_SIZE = 32


@dataclass(slots=True)
class FrozenTarget:
    """A target without its layers. Training computes in the dtype of these matrices."""

    config: Json  # under the keys of config.json
    embedding: Tensor  # [vocab, hidden]
    lm_head_weight: Tensor  # [vocab, hidden]

    def __post_init__(self) -> None:
        if not has_native_matmul(self.embedding.device, self.embedding.dtype):
            self.embedding = self.embedding.float()
            self.lm_head_weight = self.lm_head_weight.float()

    @classmethod
    def from_decoder(cls, decoder: Decoder) -> Self:
        config = decoder.config.model_dump(by_alias=True)
        return cls(config, decoder.embedding, decoder.load_lm_head_weight())

    @classmethod
    def from_transformers(cls, model: Any) -> Self:
        return cls(
            model.config.to_dict() | {"head_dim": model.model.layers[0].self_attn.head_dim},
            model.get_input_embeddings().weight.detach(),
            model.get_output_embeddings().weight.detach(),
        )

    def enable_autocast(self) -> torch.autocast:
        """Return a context in which float32 parameters multiply in the target's dtype."""
        dtype = self.embedding.dtype
        return torch.autocast(self.embedding.device.type, dtype, enabled=dtype != torch.float32)


@torch.inference_mode()
def record_decoder_states(
    decoder: Decoder, token_ids: list[int], dtype: torch.dtype
) -> TrainingSample:
    """Prefill `token_ids` with a temporary KV cache, and return the hidden states in `dtype`."""
    config, length, device = decoder.config, len(token_ids), decoder.device
    if device.type == "cuda":  # The engine's last step may still be running on its own stream.
        torch.cuda.synchronize(device)
    pages = torch.arange(-(-length // _PAGE_SIZE), dtype=torch.int32, device=device)
    cache = decoder.embedding.new_zeros(
        config.num_layers, len(pages), _PAGE_SIZE, 2, config.num_kv_heads, config.head_dim
    )
    positions, zero = torch.arange(length, device=device), torch.tensor([0], device=device)
    group = QueryGroup(zero, zero, zero + length, zero, length)
    slots = torch.zeros_like(positions)
    metadata = AttentionMetadata(pages[None], slots, positions, positions, (group,))
    layer_ids = (*get_default_aux_layer_ids(config.num_layers), config.num_layers)
    tokens = torch.tensor(token_ids)
    _, states = decoder.forward(tokens.to(device), cache, metadata, layer_ids)
    return TrainingSample(tokens, states.view(length, len(layer_ids), -1).to("cpu", dtype))


@torch.no_grad()
def record_transformers_states(model: Any, token_ids: list[int]) -> TrainingSample:
    """Run a transformers model on `token_ids`, and return the hidden states in its dtype."""
    tokens, layers = torch.tensor(token_ids), model.model.layers
    modules = [*(layers[i] for i in get_default_aux_layer_ids(len(layers))), model.model.norm]
    states: list[Tensor] = []
    with ExitStack() as hooks, avoid_emulated_matmuls(model.device, model.dtype):
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, x: states.append(x)))
        model.model(tokens[None].to(model.device), use_cache=False)
    return TrainingSample(tokens, torch.stack(states, dim=2)[0].cpu())
