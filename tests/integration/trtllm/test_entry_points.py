"""The three entry points: `LLM`, `trtllm-dyndraft serve` and `TRTLLM_DYNDRAFT`."""

import json
import os
import subprocess
import sys

import pytest

from tests.integration.trtllm.harness import (
    IS_RC17_LAYOUT,
    ROOT,
    STOCK_AUTO,
    build_request_batch,
    fake_only,
)
from trtllm_dyndraft.core.auto.profile import Profile

# At acceptance 0.7, the toy model's best draft length is 4 for one request, and 1 for 64.
WAVES = [build_request_batch([900]), build_request_batch([240] * 64)]
SHORT_WAVES = [build_request_batch([120]), build_request_batch([60] * 64)]


@pytest.mark.parametrize(
    "layout",
    [
        "model_engine",
        pytest.param("decoder_runner", marks=fake_only),
        pytest.param("decoder_graphs", marks=fake_only),
    ],
)
def test_llm_converges_and_never_misses_a_graph(host, layout):
    host.set_toy(acceptance=0.7)
    args = host.build_args(max_batch_size=64, draft_len_schedule="auto")
    run = host.generate(args, WAVES, FAKE_TRTLLM_LAYOUT=layout, TRTLLM_SKIP_KV_CACHE_ESTIMATION="0")
    host.assert_auto_converged(run, [1, 64])
    assert all(step["usedCudaGraph"] or step["numPrefillTokens"] for step in run.stats)


def test_serve_runs_trtllm_serve_with_the_yaml_and_the_flags(host):
    args = host.build_args(max_batch_size=64, draft_len_schedule="auto")
    # The trtllm-serve of 1.3.0rc17 lets the file override its flags.
    config = host.write_file("serve.yaml", args | {"max_batch_size": 64 if IS_RC17_LAYOUT else 8})
    command = ["trtllm_dyndraft", "serve", host.model, "--engine", "trtllm", "--config", config]
    flags = ["--max_batch_size", 64, "--log_level", "info"]
    flags += ["--set", "speculative_config.auto_config.save_profile=profile.json"]
    with host.run_server(*command, *flags, port=0) as complete_wave:
        for wave in SHORT_WAVES:
            complete_wave(wave)
    run = host.collect_run()
    host.assert_auto_converged(run)
    assert max(run.shapes)[0] == 64 and "steps by draft length" in run.log
    assert Profile.load(host.directory / "profile.json").timings


def test_an_unchanged_script_needs_only_the_variable(host):
    host.set_toy(acceptance=0.7)
    run = host.generate(host.build_args(max_batch_size=64), WAVES, **STOCK_AUTO)
    host.assert_auto_converged(run, [1, 64])


def test_stock_trtllm_serve_needs_only_the_variable(host):
    config = host.write_file("serve.yaml", host.build_args(max_batch_size=64))
    command = ["tensorrt_llm.commands.serve", host.model, "--config", config]
    with host.run_server(*command, TRTLLM_DYNDRAFT="auto") as complete_wave:
        for wave in SHORT_WAVES:
            complete_wave(wave)
    host.assert_auto_converged(host.collect_run())


@pytest.mark.parametrize(
    ("mode", "expected"), [("", []), ("off", []), ("auto", ["trtllm_dyndraft", "wrapt"])]
)
def test_the_startup_hook_imports_only_what_the_variable_needs(wheel_directory, mode, expected):
    code = (
        f"import site, sys; site.addsitedir({str(wheel_directory)!r}); "
        "print(sorted({'trtllm_dyndraft', 'wrapt', 'pydantic', 'numpy', 'torch'} & {*sys.modules}))"
    )
    env = os.environ | {"TRTLLM_DYNDRAFT": mode}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{expected}\n"
    )


def test_engine_auto_selects_the_embedded_engine_for_a_builtin_head(host):
    script = f"""
from trtllm_dyndraft import LLM
from trtllm_dyndraft.config.yaml_loader import parse_yaml
from unittest import mock
import sys

sys.modules["trtllm_dyndraft.llmapi.embedded"] = mock.Mock()
args = parse_yaml({(ROOT / "examples/serve.yaml").read_text()!r}, "serve.yaml")
print("engine:", LLM("model", **args).engine)
"""
    assert "engine: embedded" in host.run_script(script)


def test_the_wheel_has_the_startup_hook_and_no_fake(wheel_directory):
    names = {path.name for path in wheel_directory.iterdir() if path.suffix != ".dist-info"}
    assert names == {"trtllm_dyndraft", "trtllm_dyndraft.pth"}


def test_config_objects_streaming_and_a_second_llm_in_one_process(host):
    script = f"""
import json, logging, pathlib, tensorrt_llm.llmapi as upstream
from trtllm_dyndraft import LLM, CudaGraphConfig, Eagle3DecodingConfig, SamplingParams

def list_considered_lengths(spec):
    args = dict(max_batch_size=8, cuda_graph_config=CudaGraphConfig(max_batch_size=2))
    with LLM({host.model!r}, speculative_config=spec, max_num_tokens=256, **args) as llm:
        params = SamplingParams(max_tokens=200, ignore_eos=True)
        stream = llm.generate_async(inputs="Hello", sampling_params=params, streaming=True)
        sizes = [len(update.outputs[0].token_ids) for update in stream]
        assert llm.engine == "trtllm" and len(sizes) > 1 and sizes[-1] == 200
        return sorted(llm.get_stats()[-1]["predictedGoodput"] or ())

logging.basicConfig(level="INFO")
head = dict(speculative_model={host.model!r}, max_draft_len=3)
auto = Eagle3DecodingConfig(**head, draft_len_schedule="auto", auto_config=dict(min_draft_len=1))
lengths = [list_considered_lengths(spec) for spec in (auto, upstream.Eagle3DecodingConfig(**head))]
pathlib.Path("lengths.json").write_text(json.dumps(lengths))
"""
    assert "Using the trtllm engine" in host.run_script(script)
    assert json.loads((host.directory / "lengths.json").read_text()) == [[1, 2, 3], []]


def test_guided_decoding_needs_a_backend_and_passes_through(host):
    script = f"""
import pytest, tensorrt_llm.llmapi as upstream
from trtllm_dyndraft import LLM, GuidedDecodingParams, SamplingParams

params = SamplingParams(guided_decoding=GuidedDecodingParams(regex="a+"))
with LLM({host.model!r}, **{host.build_args(None, max_batch_size=1)!r}) as llm:
    with pytest.raises(ValueError, match="needs LLM.guided_decoding_backend"):
        llm.generate("Hello", params)
    llm.upstream.args.guided_decoding_backend = "llguidance"
    llm.upstream.generate = lambda inputs, params, **options: params.guided_decoding
    assert llm.generate("Hello", params) == upstream.GuidedDecodingParams(regex="a+")
"""
    host.run_script(script)
