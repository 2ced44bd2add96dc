"""On a GPU: quantised checkpoints, and an engine with an FP8 target."""

import pytest
import torch
from safetensors.torch import load_file

from tests.engine_helpers import force_draft_lens, sum_draft_counts
from tests.integration.test_cuda import (
    GREEDY,
    PROMPTS,
    assert_near_top_logit,
    forbid_compilation_and_sync,
    start_cuda_llm,
)
from tests.tensor_assertions import assert_relative_error
from tests.trained_models import generate_toy_text
from tests.unittest.models.record_quantized import FIXTURES, TOKENS, WRITERS
from trtllm_dyndraft.distill.target import record_decoder_states
from trtllm_dyndraft.layers.quantization.fp8 import Fp8LinearMethod
from trtllm_dyndraft.models.loader import load_decoder

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9,
    reason="needs a Hopper GPU",
)

FP8_MARGIN = 1.0  # Logits here reach 16, and FP8 has a relative error of about 3% per operand.


@pytest.mark.parametrize("name", WRITERS)
def test_checkpoints_stay_close_to_their_dequantized_reference(name):
    device = torch.device("cuda")
    target = load_decoder(
        FIXTURES / name, dtype="bfloat16", device=device, dummy=False, max_seq_len=64
    )
    states = record_decoder_states(target, TOKENS.tolist(), target.dtype).states[:, -1]
    logits = target.lm_head(states.to(device).contiguous())
    is_fp8 = isinstance(target.layers[0].mlp.gate_up_proj.method, Fp8LinearMethod)
    assert is_fp8 == name.endswith(("_tensor", "_channel", "_static", "_dynamic", "qwen_block"))
    expected = load_file(FIXTURES / name / "expected.safetensors")["logits"]
    assert_relative_error(logits, expected.double(), 0.1 if is_fp8 else 0.02)


def test_in_fp8_every_token_is_near_the_top_of_the_reference(trained):
    prompts = [*PROMPTS[1:], generate_toy_text(0, 300)]
    spec = trained.config(draft_len_schedule="auto")
    options = {"dtype": "bfloat16", "quantization": "fp8"}
    with start_cuda_llm(trained.target, spec, **options) as llm:
        with forbid_compilation_and_sync():
            llm.generate(prompts, GREEDY, use_tqdm=False)
        force_draft_lens(llm, [(4, 9), 0, 3, (2, 30)])
        results = llm.generate(prompts, GREEDY, use_tqdm=False)
        assert sum_draft_counts(llm.get_stats())[1] > 50
    assert_near_top_logit(trained.target, prompts, results, FP8_MARGIN)
