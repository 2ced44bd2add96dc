"""The scripts in benchmarks/, as far as they run without their hardware."""

import runpy
from pathlib import Path

import pytest

from trtllm_dyndraft.bench.acceptance import NAMED_RATES
from trtllm_dyndraft.bench.data.datasets import DEFAULT_LEN
from trtllm_dyndraft.bench.sweep.arms import parse_arms
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.yaml_loader import load_config

ROOT = Path(__file__).parents[3]


@pytest.fixture
def load_script(monkeypatch, mocker):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    mocker.patch.dict("os.environ")
    return lambda name: runpy.run_path(f"benchmarks/{name}.py")


def test_the_vllm_peer_runs_exactly_the_loads_of_the_gpu_script(load_script, mocker):
    peer, sweep = load_script("vllm_peer"), mocker.Mock()
    load_script("gpu")["measure_versus"](sweep, None)
    expected = {
        (spec.acceptance, dataset.input_len or DEFAULT_LEN, spec.concurrency)
        for (plan, dataset), _ in sweep.run.call_args_list
        for spec in plan.load_specs
    }
    engines = peer["parse_engines"](peer["DEFAULT_LOADS"].split())
    assert {load for _, loads in engines for load in loads} == expected
    assert (peer["OUTPUT_TOKENS"], peer["RATES"]["chat"]) == (DEFAULT_LEN, NAMED_RATES["chat"])


@pytest.mark.parametrize("name", ["gpu", "cpu"])
def test_the_config_of_a_script_covers_its_fixed_lengths(load_script, name):
    script = load_script(name)
    args = load_config(script["CONFIG"])
    config = EngineConfig(model="", speculative_config=args["speculative_config"])
    arms = parse_arms(",".join(script["FIXED_LENS"].values()), config.speculative_config)
    assert max(arm.draft_len for arm in arms) <= config.speculative_config.max_draft_len
