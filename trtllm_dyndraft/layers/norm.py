"""RMSNorm, alone or fused with the residual addition before it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from trtllm_dyndraft import ops


@dataclass(slots=True, eq=False)
class RMSNorm:
    weight: Tensor  # [hidden]
    eps: float

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Normalize [tokens, hidden]. `out` may be a column slice of a wider tensor."""
        return ops.rms_norm(x, self.weight, self.eps, out)

    def add_and_normalize(
        self, x: Tensor, residual: Tensor, residual_out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the normalized `x + residual`, and the sum. `x` may be split-K partial sums."""
        return ops.add_rms_norm(x, residual, self.weight, self.eps, residual_out)


def normalize_and_concat(inputs: Sequence[Tensor], norms: Sequence[RMSNorm]) -> Tensor:
    """Return [tokens, len(inputs) * hidden]. Each norm writes directly into its columns."""
    num_tokens, hidden_size = inputs[0].shape
    out = inputs[0].new_empty(num_tokens, len(inputs) * hidden_size)
    for index, (x, norm) in enumerate(zip(inputs, norms, strict=True)):
        norm(x, out.narrow(1, index * hidden_size, hidden_size))
    return out
