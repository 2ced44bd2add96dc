"""Every command reports an invalid prompt before it loads a model."""

import pytest
from typer.testing import CliRunner

from trtllm_dyndraft.cli.main import app

CONFIG = "speculative_config:\n  decoding_type: NGram\n  max_draft_len: 3\n"


@pytest.mark.parametrize(
    "command",
    [
        "bench throughput ./missing --config config.yaml --dataset-path",
        "bench latency ./missing --config config.yaml --dataset-path",
        "bench sweep ./missing --config config.yaml --dataset-path",
        "tune ./missing --config config.yaml --dataset-path",
        "distill ./missing --output head --prompts",
    ],
)
def test_an_invalid_row_is_reported_before_the_model_loads(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n{"text": "x"}\n')
    with pytest.raises(ValueError, match=r"rows\.jsonl, line 2: no prompt"):
        CliRunner().invoke(app, [*command.split(), "rows.jsonl"], catch_exceptions=False)


@pytest.mark.parametrize("prompt", ["", "caf\udce9"])
def test_generate_reports_an_invalid_prompt_before_the_model_loads(prompt):
    argv = ["generate", "./missing", "--prompt", "Hi", "--prompt", prompt]
    with pytest.raises(ValueError, match="--prompt number 2 must be non-empty UTF-8"):
        CliRunner().invoke(app, argv, catch_exceptions=False)
