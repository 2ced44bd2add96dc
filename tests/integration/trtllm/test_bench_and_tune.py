"""`bench` and `tune` on the trtllm engine."""

import json

import pytest
import yaml

from tests.integration.trtllm.harness import build_request_batch


def run_command(host, command, flags, **args):
    """Run a command on 8 prompts, and return the content of its output file."""
    prompts = host.write_file("prompts.json", [f"Count from {index}:" for index in range(8)])
    config = host.write_file("base.yaml", host.build_args(max_batch_size=8) | args)
    options = ["--config", config, "--dataset-path", prompts, "--ignore-eos", *flags.split(), "out"]
    host.run_module("trtllm_dyndraft", *command.split(), host.model, *options)
    return (host.directory / "out").read_text()


def test_throughput_measures_the_acceptance_and_counts_the_gpus(host):
    result = json.loads(
        run_command(host, "bench throughput", "--output-json", tensor_parallel_size=2)
    )
    assert (result["completed"], result["total_output_tokens"]) == (8, 8 * 256)
    expected = [host.toy.acceptance**position for position in range(1, 5)]
    assert result["acceptance_by_position"] == pytest.approx(expected, abs=0.06)
    setup = result["setup"]
    assert (setup["engine"], setup["drafter"]) == ("trtllm", "Eagle3")
    assert setup["hardware"].startswith("2 x ")


def test_a_sweep_gives_each_arm_its_own_draft_lengths(host):
    flags = "--arms off,2,1:3/8:1 --concurrency 1 --repeats 1 --output-len 32 --output-json"
    cells = json.loads(run_command(host, "bench sweep", flags))["cells"]
    draft_lens = {cell["arm"]: cell["total"]["mean_draft_len"] for cell in cells}
    assert draft_lens == {"off": 0, "k=2": 2, "1:3/8:1": 3}


def test_a_tuned_config_runs_on_stock_tensorrt_llm(host):
    args = yaml.safe_load(run_command(host, "tune", "--hardware H100 --output"))
    schedule = args["speculative_config"]["draft_len_schedule"]
    assert max(schedule) == 8 and min(schedule.values()) >= 1
    host.generate(args, [build_request_batch([5])], package="tensorrt_llm")
