"""A stored corpus is reused only if the same model and settings would generate it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.byte_model import create_byte_tokenizer
from tests.tiny_models import edit_config, read_tensors
from tests.unittest.distill.conftest import read_files, write_model


def change_one_weight(model):
    tensors = read_tensors(model)
    tensors["lm_head.weight"][7, 7] += 1e-3  # no hidden state depends on it
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})


def change_chat_template(model):
    tokenizer = create_byte_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<s>", "<s>>")
    tokenizer.save_pretrained(model)


def change_vocabulary(model):
    tokenizer = create_byte_tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained(model)


@pytest.mark.parametrize(
    ("change_model", "field"),
    [
        (change_one_weight, "weights"),
        (change_chat_template, "tokenizer"),
        (change_vocabulary, "tokenizer"),
        (lambda model: edit_config(model, rms_norm_eps=1e-4), "config"),
    ],
)
def test_a_changed_model_is_rejected(tmp_path, model, distill, change_model, field):
    model = shutil.copytree(model, tmp_path / "model")
    distill(model)
    stored_files = read_files(tmp_path / "work")
    change_model(model)
    with pytest.raises(ValueError, match=f"different {field}:"):
        distill(model)
    assert read_files(tmp_path / "work") == stored_files


def test_a_corpus_is_extended_but_never_mixed(tmp_path, model, distill):
    distill(model)
    stored_files = read_files(tmp_path / "work")
    distill(model, "--head", "mtp", num_tokens=300)
    assert stored_files.items() < read_files(tmp_path / "work").items()
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}')
    changes = {"max_len": 40, "seed": 1, "batch_size": 3, "prompts": tmp_path / "prompts.jsonl"}
    for name, value in changes.items():
        with pytest.raises(ValueError, match=f"different {name}:"):
            distill(model, f"--{name}", value)


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_the_path_the_sharding_and_the_dtype_have_no_effect(
    tmp_path, model, distill, generation, dtypes
):
    distill(model, "--dtype", dtypes[0])
    moved_model = write_model(tmp_path / "moved", sharded=True)
    assert "Acceptance length" in distill(moved_model, "--dtype", dtypes[1])
    assert generation.call_count == 1


def test_an_invalid_file_is_named_on_one_line(tmp_path, model, distill):
    distill(model)
    shard, manifest = tmp_path / "work/shard-00000.safetensors", tmp_path / "work/corpus.json"
    stored_files = read_files(tmp_path / "work")
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    cases = [
        (shard, stored_files[shard.name][:-9], "truncated"),
        (shard, b"", "truncated"),
        (shard, {"weight": torch.ones(2)}, "missing tensors"),
        (shard, tensors | {"lengths": tensors["lengths"] + 1}, "do not match"),
        (shard, tensors | {"states": tensors["states"][..., :8].clone()}, "hidden_size=64"),
        (shard, tensors | {"tokens": tensors["tokens"] + 999}, "vocab_size=258"),
        (manifest, stored_files[manifest.name][:40], "Invalid JSON"),
        (manifest, b"[" * 100_000, "Invalid JSON"),
        (manifest, b"[]", "object"),
        (manifest, b'{"format_version": 2}', "format_version"),
    ]
    for path, content, cause in cases:
        if isinstance(content, dict):
            save_file(content, path)
        else:
            path.write_bytes(content)
        with pytest.raises(ValueError, match=f"^{path} .*{cause}.*$"):
            distill(model)
        path.write_bytes(stored_files[path.name])
