"""The elementwise ops, as reference and as kernel, against torch in float64."""

import pytest
import torch
from torch.nn import functional

from tests.tensor_assertions import assert_relative_error

pytestmark = pytest.mark.parametrize("backend", ["reference", "triton"], indirect=True)


@pytest.mark.parametrize("x_shape", [(5, 96), (1, 5, 96), (3, 5, 96)])
def test_norms_reduce_split_k_and_write_to_column_slices(backend, x_shape):
    module, device = backend.import_module("elementwise"), backend.device
    torch.manual_seed(0)
    x, residual, weight = torch.randn(x_shape), torch.randn(5, 96), torch.rand(96)
    expected_sum = (x.view(-1, 5, 96).sum(0) + residual).double()
    expected = functional.rms_norm(expected_sum, (96,), weight.double(), 1e-5)
    x, residual, weight = (tensor.to(device) for tensor in (x, residual, weight))
    buffer = torch.zeros(5, 3, 96, device=device)
    out, _ = module.add_rms_norm(x, residual, weight, 1e-5, buffer[:, 1])
    assert_relative_error(buffer[:, 1], expected_sum, 1e-6)
    assert_relative_error(out, expected, 1e-6)
    module.rms_norm(buffer[:, 1], weight, 1e-5, out=buffer[:, 2])
    assert_relative_error(buffer[:, 2], expected, 1e-6)
    assert not buffer[:, 0].any()


def test_gather_rows_accepts_strided_tables_and_indices(backend):
    table, indices = torch.randn(9, 3, 2100), torch.tensor([[8, 0], [2, 0], [8, 0]])
    actual = backend.import_module("elementwise").gather_rows(
        table.to(backend.device)[:, 1], indices.to(backend.device)[:, 0]
    )
    assert torch.equal(actual.cpu(), table[[8, 2, 8], 1])


def test_silu_and_mul_matches_torch(backend):
    gate_up = torch.randn(3, 2 * 2100)
    gate, up = gate_up.double().chunk(2, 1)
    actual = backend.import_module("elementwise").silu_and_mul(gate_up.to(backend.device))
    assert_relative_error(actual, functional.silu(gate) * up, 1e-6)
