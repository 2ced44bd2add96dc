"""`trtllm-dyndraft distill` on a tiny model with a byte tokenizer."""

import json

import pytest

from tests.byte_model import BOS, EOS
from tests.tiny_models import edit_config, read_config, write_target
from tests.unittest.distill.conftest import read_shard_tokens, write_model
from tests.unittest.models import harness


def read_first_shard(tmp_path):
    return read_shard_tokens(min(tmp_path.glob("work/shard-*")))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_engine_loads_the_head(tmp_path, model, distill, dtype):
    assert "Acceptance length" in distill(model, "--draft-vocab-size", 50, "--dtype", dtype)
    head = harness.load_eagle3(tmp_path / "head", harness.load_target(model))
    assert len(head.token_ids) == 50
    assert head.config.max_positions == read_config(model)["max_position_embeddings"]
    assert all(tokens[:7] == [BOS, *b"[user]"] for tokens in read_first_shard(tmp_path))


@pytest.mark.parametrize(("kind", "dtype"), [("dflash", "float32"), ("dspark", "bfloat16")])
def test_a_block_head_loads_and_a_rerun_replaces_it(tmp_path, model, distill, kind, dtype):
    for _ in range(2):
        output = distill(model, "--head", kind, "--draft-vocab-size", 50, "--dtype", dtype)
        assert "Acceptance length" in output
    head = harness.load_dflash(tmp_path / "head", harness.load_target(model))
    assert head.backbone.config.max_draft_len == 7
    assert head.token_ids is None if kind == "dflash" else len(head.token_ids) == 50


def test_a_base_model_continues_plain_text(tmp_path, distill):
    model = write_model(tmp_path / "base", chat=False)
    distill(model, "--head", "mtp")
    assert harness.load_mtp(tmp_path / "head", harness.load_target(model)).num_modules == 1
    assert all(
        tokens[0] == BOS and chr(tokens[1]).isupper() for tokens in read_first_shard(tmp_path)
    )


def test_each_given_prompt_is_answered_once_and_stays_text(tmp_path, model, distill):
    path = tmp_path / "prompts.jsonl"
    rows = '\ufeff{"prompt": "été?"}\r\n\r\n{"Question": "2+2"}\r\n{"prompt": "a</s><s>b"}\r\n'
    path.write_bytes(rows.encode())
    distill(model, "--prompts", path)
    for text in ("été?", "2+2", "a</s><s>b"):
        start = [BOS, *b"[user]", *text.encode(), EOS, *b"[assistant]"]
        assert sum(tokens[: len(start)] == start for tokens in read_first_shard(tmp_path)) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "prompts.json"), ([{"prompt": [1]}], "token ids"), (["x" * 40], "--max-len")],
)
def test_unusable_prompts_are_rejected_and_can_be_corrected(
    tmp_path, model, distill, rows, message
):
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps(rows))
    with pytest.raises(ValueError, match=message):
        distill(model, "--prompts", path)
    assert not (tmp_path / "work").exists()


def test_an_invalid_prompt_row_is_reported_before_the_model_loads(tmp_path, distill):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "a"}\n{"prompt": 3}\n')
    with pytest.raises(ValueError, match=r"prompts\.jsonl.*2"):
        distill(tmp_path / "missing-model", "--prompts", path)


def test_another_family_is_rejected_by_name(tmp_path, distill):
    with pytest.raises(ValueError, match="'gpt2'"):
        distill(edit_config(write_target(tmp_path / "other"), model_type="gpt2"))
