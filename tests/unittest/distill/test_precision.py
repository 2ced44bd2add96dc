"""A CPU without 16-bit instructions multiplies in float32 only."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tiny_models import load_reference, write_target
from trtllm_dyndraft.distill import pipeline
from trtllm_dyndraft.distill.fitting import train_head
from trtllm_dyndraft.distill.training import Recipe


class MatmulRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm.", "mv.", "scaled_dot_product")):
            self.dtypes.add(args[0].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(torch.float32, "eagle3"), (torch.bfloat16, "eagle3"), (torch.float16, "mtp")],
)
def test_no_matmul_is_emulated(tmp_path, monkeypatch, dtype, kind):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    target = load_reference(write_target(tmp_path / "target", num_hidden_layers=1)).to(dtype)
    sequences = torch.arange(18).view(3, 6).tolist()
    with MatmulRecorder() as recorder:
        train_head(target, sequences, tmp_path / "head", kind, Recipe(epochs=2, batch_tokens=12))
    assert recorder.dtypes == {torch.float32}
    assert target.dtype == dtype


def test_the_engine_runs_in_float32_and_the_corpus_is_bfloat16(
    tmp_path, monkeypatch, mocker, model, distill
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    llm_class = mocker.patch.object(pipeline, "LLM", wraps=pipeline.LLM)
    distill(model, "--dtype", "bfloat16")
    assert llm_class.call_args.kwargs["dtype"] == "float32"
    assert load_file(tmp_path / "work/shard-00000.safetensors")["states"].dtype == torch.bfloat16
