"""A run never damages a finished head or another checkpoint, and an interrupted one resumes."""

import shutil
import signal

import pytest
import torch

from tests.tiny_models import load_reference, write_eagle3_head
from tests.unittest.distill.conftest import read_files
from tests.unittest.models import harness
from trtllm_dyndraft.core.checkpoint_paths import BUILTIN_DIRECTORY
from trtllm_dyndraft.distill.fitting import train_head
from trtllm_dyndraft.distill.training import Recipe, Trainer

SEQUENCES = torch.arange(96).view(4, 24).tolist()


@pytest.fixture(scope="module")
def target(model):
    return load_reference(model)


@pytest.fixture(params=["command", "train_head"])
def train(request, tmp_path, model, target, distill):
    """Trains a head through either interface. Returns whether the run finished."""

    def run_training(kind="eagle3", epochs=0.01, output=tmp_path / "head"):
        if request.param == "command":
            return distill(model, "--head", kind, "--epochs", epochs, "--output", output) != 130
        try:
            return train_head(target, SEQUENCES, str(output), kind, Recipe(epochs=epochs)) >= 1
        except KeyboardInterrupt:
            return False

    return run_training


def interrupt_training(monkeypatch, signal_number=signal.SIGINT):
    """Send the signal after the second training step."""
    run_steps = Trainer.run_steps

    def run_until_signal(self, deadline):
        steps = run_steps(self, deadline)
        yield next(steps)
        yield next(steps)
        if signal_number == signal.SIGINT:  # a background job inherits SIG_IGN for it
            raise KeyboardInterrupt
        signal.raise_signal(signal_number)

    monkeypatch.setattr(Trainer, "run_steps", run_until_signal)


def test_an_interrupted_run_leaves_a_usable_head(tmp_path, monkeypatch, model, train):
    interrupt_training(monkeypatch)
    assert not train(epochs=1000)
    engine_target = harness.load_target(model)
    head = harness.load_eagle3(tmp_path / "head", engine_target)
    assert harness.compute_draft_logits(head, engine_target, harness.TOKENS, 4, 1).isfinite().all()


def test_a_finished_head_stays_until_the_new_one_is_complete(
    tmp_path, monkeypatch, caplog, model, train
):
    output, checkpoint = tmp_path / "head", tmp_path / "head.distill-checkpoint"
    assert train()
    (output / "README.md").write_text("notes")
    finished_files = read_files(output)
    with monkeypatch.context() as patch:
        interrupt_training(patch)
        assert not train("mtp", epochs=8)
    assert read_files(output) == finished_files
    assert f"checkpoint in {checkpoint}" in caplog.text
    assert harness.load_mtp(checkpoint, harness.load_target(model)).num_modules == 1

    assert train("mtp")
    assert harness.load_mtp(output, harness.load_target(model)).num_modules == 1
    assert read_files(output).keys() == finished_files.keys()
    assert not checkpoint.exists()


def test_a_diverged_run_keeps_the_finished_head(tmp_path, target):
    train_head(target, SEQUENCES, tmp_path / "head", recipe=Recipe(epochs=1))
    finished_files = read_files(tmp_path / "head")
    with pytest.raises(ValueError, match="the loss is"):
        train_head(target, SEQUENCES, tmp_path / "head", recipe=Recipe(99, learning_rate=1e30))
    assert read_files(tmp_path / "head") == finished_files


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_a_rerun_resumes_from_the_corpus_and_then_removes_it(
    tmp_path, monkeypatch, caplog, model, distill, generation, signal_number, exit_code
):
    with monkeypatch.context() as patch:
        interrupt_training(patch, signal_number)
        for seed in (0, 1):  # other settings neither fail nor delete the first corpus
            assert distill(model, "--epochs", 99, "--seed", seed, work_dir=None) == exit_code
    assert str(tmp_path / "head.distill-corpus") in caplog.text
    assert generation.call_count == 2
    assert "Acceptance length" in distill(model, work_dir=None)
    assert generation.call_count == 2
    assert [path.name for path in tmp_path.iterdir()] == ["head"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", "weights"),
        ("model-00001-of-00002.safetensors", "weights"),
        ("shard-00000.safetensors", "no manifest"),
        ("model.safetensors.index.json", "{}"),
        ("pytorch_model.bin", "weights"),
        ("consolidated.00.pth", "weights"),
        ("Model.GGUF", "weights"),
        ("adapter_config.json", "{}"),
        ("config.json", '{"note": "dyndraft_format_version"}'),
        ("config.json", '{"dyndraft_format_version": 99}'),
        ("config.json", "[]"),
        ("config.json", "{"),
    ],
)
def test_a_foreign_file_is_rejected_before_any_work(tmp_path, distill, name, content):
    directory = tmp_path / "other"
    directory.mkdir()
    (directory / name).write_text(content)
    for flag in ("--output", "--work-dir"):
        with pytest.raises(ValueError, match=f"another checkpoint .{name}.*{flag}"):
            distill(tmp_path / "missing-model", flag, directory)
    with pytest.raises(ValueError, match=f"another checkpoint .{name}"):
        train_head(None, SEQUENCES, directory)
    assert read_files(directory) == {name: content.encode()}
    assert list(tmp_path.iterdir()) == [directory]


def test_a_model_or_a_head_of_another_origin_is_rejected(tmp_path, model, train):
    (tmp_path / "link").symlink_to(model)
    mixed = shutil.copytree(BUILTIN_DIRECTORY / "smollm2-135m", tmp_path / "mixed")
    shutil.copy(model / "model.safetensors", mixed)
    for output in (model, tmp_path / "link", mixed, write_eagle3_head(tmp_path / "other", model)):
        with pytest.raises(ValueError, match="holds another checkpoint"):
            train(output=output)


@pytest.mark.parametrize("output", [BUILTIN_DIRECTORY / "smollm2-135m", "builtin:smollm2-135m"])
def test_the_built_in_head_is_rejected(tmp_path, distill, output):
    with pytest.raises(ValueError, match="built-in"):
        train_head(None, SEQUENCES, output)
    with pytest.raises(ValueError, match="built-in"):
        distill(tmp_path / "missing-model", "--work-dir", output)


def test_the_head_and_the_corpus_can_share_a_directory(tmp_path, model, distill, generation):
    for _ in range(2):
        assert "Acceptance length" in distill(model, work_dir=tmp_path / "head")
    assert generation.call_count == 1
