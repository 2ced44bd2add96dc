"""The SwiGLU MLP of a decoder layer."""

from dataclasses import dataclass

from torch import Tensor

from trtllm_dyndraft.layers.linear import Linear


@dataclass(slots=True, eq=False)
class GatedMLP:
    gate_up_proj: Linear
    down_proj: Linear

    def forward(self, x: Tensor) -> Tensor:
        """Return [tokens, hidden], or split-K partial sums for `RMSNorm.add_and_normalize`."""
        return self.down_proj.forward_split_k(self.gate_up_proj.forward_gated(x))
