"""Config files in each encoding, and options in both spellings."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests.byte_model import create_byte_tokenizer, write_byte_model
from trtllm_dyndraft import LLM, SamplingParams
from trtllm_dyndraft.cli.main import app
from trtllm_dyndraft.config.yaml_loader import load_config

YAML = "speculative_config:\n  decoding_type: NGram\n  max_draft_len: 3\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\n\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "config.yaml").write_bytes(YAML.replace("\n", newline).encode(encoding))
    assert load_config(path) == {
        "speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: 1\na: 2\n", "'a' is repeated"), ("- a\n", "mapping"), ("a:\n\tb: 1\n", "line 2")],
)
def test_an_invalid_config_is_rejected_with_its_cause(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_config(path)


@pytest.mark.parametrize(
    "command",
    ["generate --prompt Hi", "doctor", "serve", "tune --acceptance chat"]
    + [f"bench {kind}" for kind in ("throughput", "latency", "sweep")],
)
@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("engine: in-file", ["--engine", "in-flag"], "not 'in-flag'"),
        ("engine: in-file", [], "not 'in-file'"),
        ("model: other", [], "has the key 'model'"),
    ],
)
def test_every_command_handles_the_engine_and_model_keys_identically(
    tmp_path, command, line, flags, message
):
    (config := tmp_path / "config.yaml").write_text(YAML + line)
    argv = [*command.split(), "m", "--config", str(config), *flags]
    with pytest.raises(ValueError, match=message):
        CliRunner().invoke(app, argv, catch_exceptions=False)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_generate_applies_the_chat_template(tmp_path, mocker, is_wrapped):
    if is_wrapped:  # TensorRT-LLM wraps its tokenizer.
        wrapper = SimpleNamespace(tokenizer=create_byte_tokenizer())
        mocker.patch.object(LLM, "tokenizer", wrapper)
    model = write_byte_model(tmp_path / "model")
    (config := tmp_path / "config.yaml").write_text(YAML)
    flags = ["--config", str(config), "--prompt", "Hi", "--max_tokens", "12"]
    result = CliRunner().invoke(app, ["generate", str(model), *flags])
    prompt = create_byte_tokenizer().encode("[user]Hi</s>[assistant]")
    with LLM(model) as llm:
        expected = llm.generate(prompt, SamplingParams(max_tokens=12)).outputs[0].text
    assert (result.exit_code, result.stdout_bytes) == (0, f"{expected}\n".encode())
