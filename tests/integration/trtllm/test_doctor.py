"""`trtllm-dyndraft doctor`, on both engines."""

import json

import pytest
from typer.testing import CliRunner

from trtllm_dyndraft.cli.main import app
from trtllm_dyndraft.trtllm.hooks import OPTIONAL_HOOKS, REQUIRED_NAMES

IMPORTS = """
from tensorrt_llm._torch.pyexecutor.cuda_graph_runner import CUDAGraphRunner
from tensorrt_llm._torch.speculative import utils
from tests.integration.trtllm.simulation import toy_model
from tests.integration.trtllm.simulation.gpu import GPU
"""
WRONG_OUTPUT = """
advance_state = toy_model.advance_state
toy_model.advance_state = lambda state, token: advance_state(state + GPU.step["draft_len"], token)
"""
COLLAPSING_ACCEPTANCE = """
draft_token = toy_model.draft_token
toy_model.draft_token = lambda state, rate: draft_token(state, rate * (GPU.step["draft_len"] == 1))
"""
NO_PADDING = (
    "CUDAGraphRunner._get_padded_batch = lambda self, batch, resource_manager, runtime_draft_len: 0"
)
IGNORED_SCHEDULE = "utils.get_draft_len_for_batch_size = lambda *args: 4"


def run_doctor(host, *, fails=False, **spec):
    config = host.write_file("config.yaml", host.build_args(max_batch_size=8, **spec))
    return host.run_module("trtllm_dyndraft", "doctor", host.model, "--config", config, fails=fails)


def test_doctor_reports_each_hook_point(host, wheel_directory):
    host.inject_code(f"site.getsitepackages = lambda: [{str(wheel_directory)!r}]")
    report = host.run_module("trtllm_dyndraft", "doctor")
    assert "engine in use: trtllm" in report and "ok    start-up hook" in report
    assert all(f".{name.attribute}: found" in report for name in REQUIRED_NAMES)
    assert all(f".{name.attribute}: " in report for name, _ in OPTIONAL_HOOKS)


@pytest.mark.parametrize("spec", [{}, {"draft_len_schedule": "auto"}])
def test_a_working_installation_passes(host, spec):
    report = run_doctor(host, **spec)
    assert all(f"ok    {name}" in report for name in ("draft length", "CUDA graphs", "acceptance"))


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (WRONG_OUTPUT, "output"),
        (COLLAPSING_ACCEPTANCE, "acceptance"),
        (NO_PADDING, "CUDA graphs"),
        (IGNORED_SCHEDULE, "draft length"),
        ("del CUDAGraphRunner.replay", "CUDAGraphRunner.replay"),
    ],
    ids=lambda value: value if len(value) < 23 else "fault",
)
def test_doctor_finds_a_faulty_installation(host, fault, check):
    host.inject_code(IMPORTS + fault)
    assert f"FAIL  {check}" in run_doctor(host, fails=True)


def test_doctor_checks_the_embedded_engine(tmp_path):
    from tests.tiny_models import write_target

    target = str(write_target(tmp_path / "target"))
    spec = {"decoding_type": "Draft_Target", "speculative_model": target, "max_draft_len": 4}
    args = {"skip_tokenizer_init": True, "dtype": "float32", "speculative_config": spec}
    (tmp_path / "config.yaml").write_text(json.dumps(args))
    command = ["doctor", target, "--config", str(tmp_path / "config.yaml"), "--engine", "embedded"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert all(
        f"ok    {name}" in result.output for name in ("output", "draft length", "acceptance")
    )
