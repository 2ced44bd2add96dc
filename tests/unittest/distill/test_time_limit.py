"""`max_minutes` bounds every phase. The clock is simulated: each forward pass takes 1 s."""

from types import SimpleNamespace

import pytest
from transformers import LlamaModel

from tests.tiny_models import load_reference, read_tensors
from tests.unittest.distill.conftest import read_shard_tokens
from trtllm_dyndraft.distill import (
    data_generation,
    evaluation,
    fitting,
    time_limit,
    training,
    work_directory,
)
from trtllm_dyndraft.distill.fitting import train_head
from trtllm_dyndraft.distill.training import Recipe
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.models.draft_head import HeadModule


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in (evaluation, fitting, data_generation, time_limit, training, work_directory):
        monkeypatch.setattr(module, "time", clock)

    def add_latency(forward):
        def advance_clock(*args, **kwargs):
            clock.now += 1
            return forward(*args, **kwargs)

        return advance_clock

    for model_class in (LlamaModel, Decoder, HeadModule):
        monkeypatch.setattr(model_class, "forward", add_latency(model_class.forward))
    return clock


def test_the_limit_includes_the_generation(tmp_path, model, distill, clock):
    assert "Acceptance" in distill(model, "--max-minutes", 0.7, "--epochs", 1e9, num_tokens=None)
    assert 32 <= clock.now <= 42
    assert [path.name for path in tmp_path.glob("work/shard-*")] == ["shard-00000.safetensors"]


def test_the_deadline_aborts_running_dialogues(tmp_path, model, distill, clock):
    distill(model, "--max-minutes", 0.7, "--max-len", 400, num_tokens=None)
    assert clock.now <= 42
    assert max(map(len, read_shard_tokens(tmp_path / "work/shard-00000.safetensors"))) < 100


def test_a_large_batch_is_generated_in_chunks_that_can_finish(
    tmp_path, model, distill, clock, generation
):
    distill(model, "--max-minutes", 6, "--batch-size", 256, num_tokens=None)
    chunk_sizes = [len(call.args[1]) for call in generation.call_args_list]
    lengths = [
        len(tokens) for tokens in read_shard_tokens(tmp_path / "work/shard-00000.safetensors")
    ]
    assert chunk_sizes[0] == 8 < chunk_sizes[1] < 32
    assert (len(lengths), max(lengths[8:])) == (sum(chunk_sizes), 48)


def test_truncated_prompts_are_not_stored(tmp_path, model, distill, clock):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}')
    flags = ["--prompts", tmp_path / "prompts.jsonl", "--max-minutes", 0.01]
    assert "Acceptance" in distill(model, *flags, num_tokens=None)
    assert not list(tmp_path.glob("work/shard-*"))


def test_an_explicit_token_count_is_generated_in_full(tmp_path, model, distill, clock):
    assert "Acceptance" in distill(model, "--max-minutes", 0.01, num_tokens=300)
    shards = map(read_shard_tokens, tmp_path.glob("work/shard-*"))
    assert sum(len(tokens) for shard in shards for tokens in shard) >= 300


@pytest.mark.parametrize(("max_minutes", "max_seconds"), [(1, 60), (1e-9, 6)])
def test_train_head_counts_the_targets_forward_passes(
    tmp_path, model, clock, max_minutes, max_seconds
):
    recipe = Recipe(epochs=1e9, max_minutes=max_minutes, batch_tokens=24)
    train_head(load_reference(model), [[1, 2, 3, 4, 5]] * 1000, tmp_path, recipe=recipe)
    assert 50 * max_minutes <= clock.now <= max_seconds
    assert read_tensors(tmp_path)["fc.weight"].isfinite().all()
