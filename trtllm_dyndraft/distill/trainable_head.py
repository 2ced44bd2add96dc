"""A new head: its config, its initial weights and its checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from trtllm_dyndraft.distill.corpus import FINAL_STATE
from trtllm_dyndraft.distill.directories import CONFIG_NAME, WEIGHTS_NAME
from trtllm_dyndraft.distill.target import FrozenTarget
from trtllm_dyndraft.distill.trainable_weights import TrainableWeights
from trtllm_dyndraft.models.config import Json, parse_config
from trtllm_dyndraft.models.dflash import MARKOV_W1, MARKOV_W2, DFlashBackbone
from trtllm_dyndraft.models.dflash_config import DFlashConfig, flatten_dflash_config
from trtllm_dyndraft.models.draft_head import HEAD_FORMAT_VERSION, HeadModule
from trtllm_dyndraft.models.eagle3 import Eagle3Module
from trtllm_dyndraft.models.eagle3_config import LAYER_IDS_KEY, get_default_aux_layer_ids
from trtllm_dyndraft.models.mtp import MtpModule, get_mtp_layouts
from trtllm_dyndraft.paths import publish_directory

_KEYS_FROM_TARGET = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
    "vocab_size",
)
_CONSTANT_CONFIG = {
    "dyndraft_format_version": HEAD_FORMAT_VERSION,
    "model_type": "llama",
    "hidden_act": "silu",
    "num_hidden_layers": 1,
    # Larger than most targets', so that low-frequency channels match tokens at any distance.
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
}
_BLOCK_LAYER_CONFIG = {"model_type": "qwen3", "num_hidden_layers": 2}
BLOCK_DRAFT_LEN = 7
MAX_MARKOV_RANK = 256


class TrainableHead:
    """A head with trainable weights. It uses the target's embedding and LM head."""

    module: HeadModule  # of an autoregressive head
    token_ids: Tensor  # [draft vocab] the target's id of each draft token
    state_indices: slice  # the part of `TrainingSample.states` that the head reads

    def __init__(self, target: FrozenTarget, layer_config: Json | None = None) -> None:
        self.target, self.weights = target, TrainableWeights(target.embedding.device)
        self._raw_config = {key: target.config[key] for key in _KEYS_FROM_TARGET} | _CONSTANT_CONFIG
        self._raw_config |= layer_config or {}
        self.config = parse_config(self._raw_config, "the new head", is_head=True)
        self._buffers: dict[str, Tensor] = {}

    def init_weights(self, states: Tensor, tokens: Tensor) -> None:
        """Adapt the initial weights to [tokens, 4, hidden] states from the corpus."""

    def save_checkpoint(self, directory: Path) -> None:
        tensors = {
            name: tensor.detach().to("cpu", torch.bfloat16)
            for name, tensor in self._get_stored_weights().items()
        }
        with publish_directory(directory) as staging_directory:
            config_text = json.dumps(self._raw_config, indent=2, sort_keys=True) + "\n"
            (staging_directory / CONFIG_NAME).write_text(config_text)
            content = save(tensors | self._buffers, metadata={"format": "pt"})
            (staging_directory / WEIGHTS_NAME).write_bytes(content)

    def _get_stored_weights(self) -> dict[str, Tensor]:
        return {name: self.weights.get_tensor(name) for name in self.weights.stored_tensors}

    def _scale_fc_inputs(self, states: Tensor) -> Tensor:
        """Give each input channel of `fc` unit variance on `states`, and return those inputs."""
        inputs = states[:, self.state_indices].flatten(1).float()
        # The channels of the residual stream differ in scale by orders of magnitude.
        scale = self.weights.input_scales["fc.weight"] = (inputs.square().mean(0) + 1e-12).rsqrt()
        return inputs * scale


class TrainableMtpHead(TrainableHead):
    """One module under MiMo's tensor names. MTP has no draft vocabulary, so it drafts any token."""

    state_indices = slice(FINAL_STATE, None)

    def __init__(self, target: FrozenTarget, max_seq_len: int, token_ids: Tensor) -> None:
        super().__init__(target)
        layout = get_mtp_layouts(0, target.config["num_hidden_layers"])["mimo"]
        self.module = MtpModule(self.weights, self.config, target.embedding, max_seq_len, layout)
        self.token_ids = torch.arange(self.config.vocab_size, device=token_ids.device)
        self._raw_config["num_nextn_predict_layers"] = 1


class TrainableEagle3Head(TrainableHead):
    """An EAGLE-3 head in SpecForge's layout, with the draft vocabulary `token_ids`."""

    state_indices = slice(FINAL_STATE)

    def __init__(self, target: FrozenTarget, max_seq_len: int, token_ids: Tensor) -> None:
        super().__init__(target)
        layer_ids = get_default_aux_layer_ids(target.config["num_hidden_layers"])
        self._raw_config |= {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": len(token_ids),
            "eagle_config": {LAYER_IDS_KEY: layer_ids},
        }
        aux_sizes = [self.config.hidden_size] * len(layer_ids)
        self.module = Eagle3Module(
            self.weights, self.config, target.embedding, max_seq_len, self._raw_config, aux_sizes
        )
        self.token_ids = token_ids
        self._buffers["d2t"] = token_ids.cpu() - torch.arange(len(token_ids))

    @torch.no_grad()
    def init_weights(self, states: Tensor, tokens: Tensor) -> None:
        """Scale the inputs of `fc`, and initialize the attention as an induction head.

        An induction head finds earlier occurrences of the newest token, and copies what followed
        them. So `fc` recovers token p from the states at p (by ridge regression), keys encode
        token p, and queries and values encode token p + 1. Training finds this circuit slowly.
        """
        parameters, config = self.weights.stored_tensors, self.config
        inputs = self._scale_fc_inputs(states)
        gram = inputs.T @ inputs
        gram.diagonal().add_(0.05 * len(inputs))
        embedded = self.module.layer.input_norm(self.target.embedding[tokens].float())
        parameters["fc.weight"].add_(0.5 * torch.linalg.solve(gram, inputs.T @ embedded).T)

        hidden, kv_heads, head_dim = config.hidden_size, config.num_kv_heads, config.head_dim
        basis = nn.init.orthogonal_(gram.new_empty(kv_heads * head_dim, hidden))
        basis = basis.view(kv_heads, head_dim, hidden)
        frequency_index = torch.arange(head_dim, device=basis.device) % (head_dim // 2)
        low_frequency_basis = basis * (frequency_index >= 3 * head_dim // 16)[:, None]
        q, k, v, o = (parameters[f"midlayer.self_attn.{x}_proj.weight"] for x in "qkvo")
        # Only the first query head of each KV head is initialized in this way.
        q.view(kv_heads, -1, head_dim, 2 * hidden)[:, 0, :, :hidden] += low_frequency_basis
        k.view(kv_heads, head_dim, 2 * hidden)[..., hidden:] += 1.4 * low_frequency_basis
        v.view(kv_heads, head_dim, 2 * hidden)[..., :hidden] += basis
        o.view(hidden, kv_heads, -1, head_dim)[:, :, 0] += 0.3 * basis.permute(2, 0, 1)


class TrainableBlockHead(TrainableHead):
    """A DFlash head in z-lab's layout. That has no draft vocabulary, so it drafts any token."""

    state_indices = slice(FINAL_STATE)

    def __init__(self, target: FrozenTarget, max_seq_len: int, token_ids: Tensor) -> None:
        super().__init__(target, _BLOCK_LAYER_CONFIG)
        self.token_ids, num_target_layers = token_ids, target.config["num_hidden_layers"]
        # The last token id is usually reserved, or else rare.
        self._apply_layout(get_default_aux_layer_ids(num_target_layers), self.config.vocab_size - 1)
        settings = flatten_dflash_config(self._raw_config, "the new head", num_target_layers)
        self.backbone = DFlashBackbone(
            self.weights, self.config, DFlashConfig(**settings), target.embedding, max_seq_len
        )

    def init_weights(self, states: Tensor, tokens: Tensor) -> None:
        self._scale_fc_inputs(states)

    def compute_logits(self, output: Tensor, parents: Tensor, token_ids: Tensor) -> Tensor:
        """Return the logits of `token_ids`, for rows of `output` that follow the `parents`."""
        return output @ self.target.lm_head_weight[token_ids].T

    def _apply_layout(self, layer_ids: list[int], mask_token_id: int) -> None:
        """Complete the config, and set `token_ids` and the tensors that the backbone lacks."""
        self.token_ids = torch.arange(self.config.vocab_size, device=self.token_ids.device)
        self._raw_config |= {
            "architectures": ["DFlashDraftModel"],
            "block_size": 1 + BLOCK_DRAFT_LEN,
            "dflash_config": {"mask_token_id": mask_token_id, "target_layer_ids": layer_ids},
            "num_target_layers": self.target.config["num_hidden_layers"],
        }


class TrainableDSparkHead(TrainableBlockHead):
    """A DSpark head in speculators' layout, with the draft vocabulary `token_ids`."""

    def compute_logits(self, output: Tensor, parents: Tensor, token_ids: Tensor) -> Tensor:
        w1, w2 = map(self.weights.get_tensor, (MARKOV_W1, MARKOV_W2))
        return super().compute_logits(output, parents, token_ids) + w1[parents] @ w2[token_ids].T

    def _apply_layout(self, layer_ids: list[int], mask_token_id: int) -> None:
        vocab_size, ids = self.config.vocab_size, self.token_ids.cpu()
        rank = min(MAX_MARKOV_RANK, self.config.hidden_size // 4)
        for name in (MARKOV_W1, MARKOV_W2):
            self.weights.load_linear({name.removesuffix(".weight"): vocab_size}, rank)
        if len(ids) < vocab_size:
            self._buffers["d2t"] = ids - torch.arange(len(ids))
            self._buffers["t2d"] = torch.isin(torch.arange(vocab_size), ids)
        self._raw_config = {
            "dyndraft_format_version": self._raw_config.pop("dyndraft_format_version"),
            "architectures": ["DSparkDraftModel"],
            "speculators_model_type": "dspark",
            "speculators_config": {
                "algorithm": "dspark",
                "proposal_methods": [
                    {"proposal_type": "greedy", "speculative_tokens": BLOCK_DRAFT_LEN}
                ],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": None, "architectures": []},
            },
            "transformer_layer_config": self._raw_config,
            "aux_hidden_state_layer_ids": [layer_id + 1 for layer_id in layer_ids],
            "block_size": BLOCK_DRAFT_LEN,
            "sample_from_anchor": True,
            "mask_token_id": mask_token_id,
            "draft_vocab_size": len(ids),
            "markov_rank": rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
        }

    def _get_stored_weights(self) -> dict[str, Tensor]:
        weights = super()._get_stored_weights()
        weights[MARKOV_W2] = weights[MARKOV_W2][self.token_ids]
        if "d2t" in self._buffers:  # The layout stores the LM head of a reduced vocabulary.
            weights["lm_head.weight"] = self.target.lm_head_weight[self.token_ids]
        return weights


HEAD_CLASSES: dict[str, Callable[[FrozenTarget, int, Tensor], TrainableHead]] = {
    "eagle3": TrainableEagle3Head,
    "mtp": TrainableMtpHead,
    "dflash": TrainableBlockHead,
    "dspark": TrainableDSparkHead,
}
