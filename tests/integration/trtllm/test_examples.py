"""The TensorRT-LLM examples, on the toy model and on one rank."""

import re

import pytest
import yaml

from tests.integration.trtllm.harness import ROOT, STOCK_AUTO, build_request_batch, needs_rc24


def read_example(host, name):
    text = re.sub(
        r"(meta-llama|yuhuili|deepseek-ai)/[\w.-]+",
        host.model,
        (ROOT / "examples" / name).read_text(),
    )
    return re.sub(r"(parallel_size(=|: ))8", r"\g<1>1", text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trtllm_llama_eagle3", "steps by draft length"),
        pytest.param("trtllm_deepseek_mtp", "tokens per step", marks=needs_rc24),
    ],
)
def test_a_script_runs(host, name, expected):
    script = read_example(host, f"{name}.py").replace("max_tokens=256", "max_tokens=16")
    assert expected in host.run_script(script)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trtllm_llama_eagle3", {}),
        pytest.param("trtllm_deepseek_mtp", STOCK_AUTO, marks=needs_rc24),
    ],
)
def test_a_yaml_file_is_accepted(host, name, options):
    host.generate(
        yaml.safe_load(read_example(host, f"{name}.yaml")), [build_request_batch([9])], **options
    )
