"""Checkpoints load as they are really stored, and an invalid one is rejected with its cause."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

from tests.tiny_models import edit_config, read_tensors, write_target
from tests.unittest.models.harness import compute_logits, load_target


class FileCreator:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def replace_with_bin(directory, content):
    (directory / "model.safetensors").unlink()
    torch.save(content, directory / "pytorch_model.bin")


def test_a_bin_file_gives_the_same_model(llama):
    expected = compute_logits(load_target(llama))
    rope_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    replace_with_bin(llama, read_tensors(llama) | rope_buffer)
    assert torch.equal(compute_logits(load_target(llama)), expected)


def test_code_in_a_bin_file_never_runs(llama):
    replace_with_bin(llama, {"weight": FileCreator(llama / "ran")})
    with pytest.raises(ValueError, match="more than named tensors"):
        load_target(llama)
    assert not (llama / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(llama, encoding):
    expected, path = load_target(llama).config, llama / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load_target(llama).config == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{,}", "config.json is not valid JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("model.safetensors", None, "no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "damaged"),
        ("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1", "damaged"),
        ("pytorch_model.bin", "", "damaged"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "b"}}', "b is missing"),
        ("model.safetensors.index.json", '{"weight_map": {"a"', "index.json is not valid JSON"),
        ("model.safetensors.index.json", '{"weight_map": []}', "index.json: weight_map must"),
        ("model.safetensors.index.json", '{"weight_map": {"a": [1]}}', "weight_map must"),
    ],
)
def test_a_missing_or_damaged_file_is_named(llama, name, content, message):
    (llama / "model.safetensors").unlink()
    (llama / name).unlink(missing_ok=True)
    if content is not None:
        (llama / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        load_target(llama)


@pytest.mark.parametrize("depth", [900, 200_000])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json"]
)
def test_a_deeply_nested_file_is_named(llama, name, depth):
    (llama / name).write_text('{"rope_scaling": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match=rf"^.*{name} is not valid JSON: recursion limit.*$"):
        load_target(llama)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin"])
def test_a_file_truncated_at_any_length_is_named_in_one_line(llama, name):
    if name == "pytorch_model.bin":
        replace_with_bin(llama, read_tensors(llama))
    content = (llama / name).read_bytes()
    for length in (0, 3, 9, 100, len(content) // 50, len(content) // 2, len(content) - 2):
        (llama / name).write_bytes(content[:length])
        with pytest.raises(ValueError, match=rf"^.*{name} is (damaged|not valid JSON).*$"):
            load_target(llama)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("lm_head.weight", None, "lacks the tensor lm_head.weight"),
        ("lm_head.weight", torch.ones(100, 64), r"lm_head.weight .*\[100, 64\].*\[128, 64\]"),
        ("lm_head.weight", torch.ones(128, 64, dtype=torch.int8), "int8.*quantization_config"),
        ("model.layers.1.self_attn.q_proj.bias", torch.ones(64), "not account for.*q_proj.bias"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_named(llama, name, tensor, message):
    tensors = read_tensors(llama) | {name: tensor}
    save_file({n: t for n, t in tensors.items() if t is not None}, llama / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_target(llama)


def test_a_missing_path_is_not_treated_as_a_hub_name(llama):
    with pytest.raises(ValueError, match="There is no directory"):
        load_target(llama / "absent")
    with pytest.raises(ValueError, match="is a file"):
        load_target(llama / "config.json")
    with pytest.raises(ValueError, match="There is no builtin:absent"):
        load_target("builtin:absent")


@pytest.fixture
def hub(tmp_path, mocker):
    """A repository with its weights in several formats, and the directory that it is fetched to."""
    remote, local = write_target(tmp_path / "remote", sharded=True), tmp_path / "commit"
    for name in ("pytorch_model.bin", "consolidated.safetensors", "tokenizer.json"):
        (remote / name).touch()
    local.mkdir()

    def download(repo_id, revision, allow_patterns):
        for name in filter_repo_objects(list_file_names(remote), allow_patterns=allow_patterns):
            shutil.copy(remote / name, local)
        return str(local)

    mocker.patch("huggingface_hub.snapshot_download", download)
    return remote, local


def list_file_names(directory, pattern="*"):
    return {path.name for path in directory.glob(pattern)}


def test_one_copy_of_the_weights_is_downloaded(hub):
    remote, local = hub
    assert load_target("some/model").checkpoint.directory == local
    assert list_file_names(remote) - list_file_names(local) == {
        "pytorch_model.bin",
        "consolidated.safetensors",
    }


def test_no_weights_are_downloaded_for_a_dummy_or_a_rejected_model(hub):
    remote, local = hub
    load_target("some/model", dummy=True)
    edit_config(remote, model_type="gpt2")
    with pytest.raises(ValueError, match="gpt2"):
        load_target("some/model")
    assert list_file_names(local) == list_file_names(remote, "*.json")
