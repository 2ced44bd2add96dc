"""No output of a command replaces a file that its model or its config names."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from trtllm_dyndraft.cli.main import app

CONFIG = """
speculative_config:
  decoding_type: Eagle3
  speculative_model: head
  max_draft_len: 3
  draft_len_schedule: auto
  auto_config: {save_profile: profile.json}
"""
CHECKPOINT_FILES = ("target/config.json", "target/tokenizer.json", "head/model.safetensors")
BENCHMARKS = [f"bench {kind} target" for kind in ("throughput", "latency", "sweep")]


@pytest.mark.parametrize(
    "command",
    [
        *(f"{bench} --output-json {name}" for bench in BENCHMARKS for name in CHECKPOINT_FILES),
        *(f"{bench} --output-json profile.json" for bench in BENCHMARKS),
        "bench throughput target --dataset-path profile.json",
        "tune target --output target/config.json",
        "tune target --save-profile head/model.safetensors",
    ],
)
def test_an_output_that_is_an_input_or_the_profile_is_rejected(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, [*CHECKPOINT_FILES, "profile.json"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    Path("config.yaml").write_text(CONFIG)
    with pytest.raises(ValueError, match="also an input or another output"):
        CliRunner().invoke(
            app, [*command.split(), "--config", "config.yaml"], catch_exceptions=False
        )
