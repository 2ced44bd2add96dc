"""Rotary position embeddings (RoPE): transformers' frequencies, and the cos/sin table."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# dynamic's frequencies change only past max_position_embeddings, the limit for max_seq_len.
# longrope's change within it.
STATIC_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
NUM_LOOKAHEAD_POSITIONS = 128  # Draft and padding tokens may lie past max_seq_len.


class RopeConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    inv_freq: tuple[float, ...] = Field(repr=False)
    attention_scaling: float
    max_positions: int

    def build_cos_sin(self, max_seq_len: int, device: torch.device) -> Tensor:
        """Return [positions, head_dim] in float32: the cosines, then the sines."""
        inv_freq = torch.tensor(self.inv_freq, dtype=torch.float32, device=device)
        positions = torch.arange(max_seq_len + NUM_LOOKAHEAD_POSITIONS, device=device)
        angles = torch.outer(positions, inv_freq)
        return torch.cat([angles.cos(), angles.sin()], dim=-1).mul_(self.attention_scaling)


def compute_rope_config(config: PreTrainedConfig, key: str) -> RopeConfig:
    """Run transformers' RoPE function for `config`. `key` names the parameters in errors."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = copy.deepcopy(config)
    parameters = config.rope_parameters
    rope_type, fraction = parameters.get("rope_type"), parameters.get("partial_rotary_factor", 1)
    if any(isinstance(value, dict) for value in parameters.values()):
        raise ValueError(f"{key} has parameters for each layer type, which is not implemented")
    if rope_type not in STATIC_ROPE_TYPES:
        raise ValueError(f"{key}.rope_type={rope_type!r} is not one of {STATIC_ROPE_TYPES}")
    if fraction != 1 and rope_type != "proportional":
        raise ValueError(f"partial_rotary_factor={fraction!r} is not implemented")
    if rope_type == "default":  # ROPE_INIT_FUNCTIONS has no entry for it.
        parameters |= {"rope_type": "linear", "factor": 1.0}

    inv_freq, attention_scaling = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    if not inv_freq.isfinite().all():
        raise ValueError(f"{key}={parameters!r} gives frequencies that are not finite")
    max_positions = config.max_position_embeddings
    if rope_type == "yarn" and parameters["factor"]:
        # Qwen's instructions for YaRN leave max_position_embeddings at the original value.
        scaled_length = parameters["original_max_position_embeddings"] * parameters["factor"]
        max_positions = max(max_positions, int(scaled_length))
    return RopeConfig(
        inv_freq=inv_freq.tolist(),
        attention_scaling=attention_scaling,
        max_positions=max_positions,
    )
