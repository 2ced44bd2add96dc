"""On a GPU: guided steps replay split graphs, and give the tokens of the CPU."""

import pytest
import torch

from tests.engine_helpers import get_output_tokens, start_llm, sum_draft_counts
from tests.guided_cases import create_mixed_batch, write_guided_models
from tests.integration.test_cuda import forbid_compilation_and_sync, start_cuda_llm
from trtllm_dyndraft import MTPDecodingConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("schedule", [{2: 3, 4: 1}, "auto"])
def test_guided_graphs_give_the_tokens_of_the_cpu(tmp_path, schedule):
    target, head = write_guided_models(tmp_path)
    prompts, params, _ = create_mixed_batch()
    with start_llm(target, skip_tokenizer_init=False) as llm:
        expected = get_output_tokens(llm.generate(prompts, params, use_tqdm=False))
    spec = MTPDecodingConfig(speculative_model=head, max_draft_len=3, draft_len_schedule=schedule)
    with (
        start_cuda_llm(target, spec, skip_tokenizer_init=False) as llm,
        forbid_compilation_and_sync(),
    ):
        for _ in range(2):  # The first run captures the guided graphs.
            assert get_output_tokens(llm.generate(prompts, params, use_tqdm=False)) == expected
        unguided = llm.generate(prompts[3::4], params[3::4], use_tqdm=False)
        stats = llm.get_stats()
    assert get_output_tokens(unguided) == expected[3::4]
    assert all(entry["usedCudaGraph"] for entry in stats if not entry["numPrefillTokens"])
    assert sum_draft_counts(stats)[1] > 0
