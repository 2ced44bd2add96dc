"""Heads and a corpus that the released `distill` wrote, in format version 1, still open.

The fixtures' target is a seeded model of hidden size 16, trained to repeat one sentence.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from tests.byte_model import BOS, EOS, create_byte_tokenizer
from tests.engine_helpers import generate_greedy, get_output_tokens, start_llm, sum_draft_counts
from tests.tiny_models import read_tensors
from tests.unittest.distill.conftest import read_files
from trtllm_dyndraft import Eagle3DecodingConfig, MTPDecodingConfig

FIXTURES = Path(__file__).parents[2] / "fixtures/format_v1/distill"


@pytest.fixture
def target(tmp_path):
    directory = shutil.copytree(FIXTURES / "target", tmp_path / "target")
    create_byte_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def corpus_flags(tmp_path):
    """Copies the corpus to the work directory, and returns the flags that generated it."""
    shutil.copytree(FIXTURES / "corpus", tmp_path / "work")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi"}\n')
    return ["--prompts", tmp_path / "prompts.jsonl", "--batch-size", 3, "--max-len", 40]


@pytest.mark.parametrize(
    ("kind", "config_class"), [("eagle3", Eagle3DecodingConfig), ("mtp", MTPDecodingConfig)]
)
def test_a_head_drafts_tokens_that_are_accepted(target, kind, config_class):
    spec = config_class(speculative_model=FIXTURES / kind, max_draft_len=3)
    with start_llm(target, spec) as llm:
        results = generate_greedy(llm, [[BOS, *b"[user]Hi", EOS, *b"[assistant]"]], 25)
        num_drafted, num_accepted = sum_draft_counts(llm.get_stats())
    assert bytes(get_output_tokens(results)[0]) == b"The quick brown fox jumps"
    assert num_accepted > 0.6 * num_drafted


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_corpus_is_reused_and_a_head_is_replaceable(
    tmp_path, target, corpus_flags, distill, generation, dtype
):
    shutil.copytree(FIXTURES / "mtp", tmp_path / "head")
    assert "Acceptance length" in distill(target, *corpus_flags, "--dtype", dtype)
    assert generation.call_count == 0
    assert read_files(tmp_path / "work") == read_files(FIXTURES / "corpus")


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1.02), ("bfloat16", 0.3)])
def test_the_corpus_is_rejected_after_the_weights_change(
    target, corpus_flags, distill, dtype, scale
):
    tensors = read_tensors(target)
    tensors["model.layers.1.mlp.down_proj.weight"] *= scale
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ValueError, match=r"shard-00000\.safetensors .* different weights"):
        distill(target, *corpus_flags, "--dtype", dtype)
