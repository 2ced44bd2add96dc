"""Block-parallel drafters on a GPU: graphs agree with the CPU, and FP8 keeps the acceptance."""

import pytest
import torch

from tests.engine_helpers import force_draft_lens, get_output_tokens, sum_draft_counts
from tests.integration.test_cuda import (
    GREEDY,
    MIXED,
    PROMPTS,
    forbid_compilation_and_sync,
    start_cuda_llm,
)
from tests.tiny_models import write_block_head
from tests.unittest.models.record_block_heads import get_sliding_layer
from trtllm_dyndraft import DFlashDecodingConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def create_spec(trained, tmp_path):
    def create(kind, **settings):
        if kind != "dflash2":
            return trained.config(kind, **settings)
        head = write_block_head(
            tmp_path, trained.target, "DFlash2DraftModel", layer=get_sliding_layer(9)
        )
        return DFlashDecodingConfig(speculative_model=head, max_draft_len=4, **settings)

    return create


@pytest.mark.parametrize("kind", ["dflash", "dspark", "dflash2"])
def test_graphs_give_the_tokens_and_the_acceptance_of_the_cpu(trained, create_spec, kind):
    spec, tokens, accepted_counts = create_spec(kind), [], []
    for device in ("cpu", "cuda"):
        with start_cuda_llm(
            trained.target, spec, device=device, disable_overlap_scheduler=True
        ) as llm:
            force_draft_lens(llm, [4, 0, 0, (4, 24), 1, 2])
            tokens.append(get_output_tokens(llm.generate(PROMPTS, MIXED, use_tqdm=False)))
            accepted_counts.append(sum_draft_counts(llm.get_stats())[1])
    assert tokens[0] == tokens[1]
    assert accepted_counts[1] == pytest.approx(accepted_counts[0], rel=0.15, abs=5)


@pytest.mark.parametrize(("kind", "min_accepted"), [("dspark", 100), ("dflash2", 0)])
def test_a_bfloat16_engine_serves_under_auto_without_compiling_or_waiting(
    trained, create_spec, kind, min_accepted
):
    """On Hopper the drafter runs in FP8."""
    spec = create_spec(kind, draft_len_schedule="auto")
    with start_cuda_llm(trained.target, spec, dtype="bfloat16") as llm:
        with forbid_compilation_and_sync():
            llm.generate(PROMPTS, MIXED, use_tqdm=False)
        stats = llm.get_stats()
        assert all(entry["usedCudaGraph"] for entry in stats if not entry["numPrefillTokens"])
        force_draft_lens(llm, [4])
        llm.generate(PROMPTS, GREEDY, use_tqdm=False)
        num_drafted, num_accepted = sum_draft_counts(llm.get_stats())
    assert num_drafted > num_accepted >= min_accepted
