"""Differentiable layers, from which the head modules of `models` can be built for training."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trtllm_dyndraft.layers.linear import Linear
from trtllm_dyndraft.layers.linear_method import LinearMethod
from trtllm_dyndraft.layers.norm import RMSNorm


class TrainableWeights:
    """A `WeightSource` that creates each float32 parameter on first use. It has no biases.

    Fused projections remain separate parameters, because Muon orthogonalizes each matrix.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.stored_tensors: dict[str, nn.Parameter] = {}
        self.input_scales: dict[str, Tensor] = {}
        """Constant [in_size] factors on the columns of a matrix, which precondition its updates."""

    def get_tensor(self, name: str) -> Tensor:
        """Return the tensor that the forward pass uses and that a checkpoint stores."""
        parameter = self.stored_tensors[name]
        return parameter * self.input_scales[name] if name in self.input_scales else parameter

    def load_linear(self, out_sizes: dict[str, int], in_size: int, bias: bool = False) -> Linear:
        names = [f"{name}.weight" for name in out_sizes]
        for name, out_size in zip(names, out_sizes.values(), strict=True):
            if name not in self.stored_tensors:
                weight = nn.Linear(in_size, out_size, bias=False).weight
                self.stored_tensors[name] = nn.Parameter(weight.detach().to(self._device))
        return Linear(_TrainableLinearMethod(self, names))

    def load_norm(self, name: str, size: int, eps: float) -> RMSNorm:
        weight = self.stored_tensors[f"{name}.weight"] = nn.Parameter(
            torch.ones(size, device=self._device)
        )
        return _TrainableNorm(weight, eps)


class _TrainableLinearMethod(LinearMethod):
    def __init__(self, weights: TrainableWeights, names: list[str]) -> None:
        self._weights, self._names = weights, names

    def apply(self, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        return F.linear(x, torch.cat([self._weights.get_tensor(name) for name in self._names]))

    def apply_gated(self, x: Tensor, bias: Tensor | None) -> Tensor:
        gate, up = (F.linear(x, self._weights.get_tensor(name)) for name in self._names)
        return F.silu(gate) * up


class _TrainableNorm(RMSNorm):
    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        normed = F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps).to(x.dtype)
        return normed if out is None else out.copy_(normed)

    def add_and_normalize(
        self, x: Tensor, residual: Tensor, residual_out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        residual = residual + x
        return self(residual), residual
