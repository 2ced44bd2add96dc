"""The warm-up steps of a GPU also run on a CPU, and leave no request state behind."""

from tests.aligned_models import write_aligned_models
from tests.engine_helpers import (
    call_on_engine_thread,
    force_draft_lens,
    generate_greedy,
    get_output_tokens,
    start_llm,
    sum_draft_counts,
)
from trtllm_dyndraft import MTPDecodingConfig
from trtllm_dyndraft.core.shapes import BudgetOptions
from trtllm_dyndraft.engine.warmup import run_warmup


def test_warmup_changes_neither_tokens_nor_acceptance(tmp_path):
    target, head = write_aligned_models(tmp_path)
    spec, budget = (
        MTPDecodingConfig(speculative_model=head, max_draft_len=2),
        BudgetOptions(True, True, 8, 16),
    )
    runs = []
    with start_llm(target, spec, max_batch_size=2, max_num_tokens=32, max_seq_len=48) as llm:
        for _ in range(2):
            force_draft_lens(llm, [(2, 6), 0, 2])
            tokens = get_output_tokens(generate_greedy(llm, [[1, 2, 3], [4]], 12))
            runs.append((tokens, sum_draft_counts(llm.get_stats())))
            call_on_engine_thread(llm, lambda engine: run_warmup(engine.runner, budget))
    assert runs[0] == runs[1]
    assert runs[0][1][1] > 0
