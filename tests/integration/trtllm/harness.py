"""Runs programs as a user would, and checks their tokens against the toy model."""

import json
import os
import re
import signal
import socket
import statistics
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from packaging.version import Version

from tests.integration.trtllm.simulation.fork_server import SETUP_VARIABLE, Process
from tests.integration.trtllm.simulation.gpu import WAVE_SIZE_FILE
from tests.integration.trtllm.simulation.toy_model import ToyConfig, generate_greedy

ROOT = Path(__file__).parents[3]
FAKE_DIRECTORY = Path(__file__).parent / "fake_tensorrt_llm"
UPSTREAM_SOURCE = os.environ.get("TRTLLM_SOURCE")
TIMEOUT_S = 600
STOCK_AUTO = {"package": "tensorrt_llm", "TRTLLM_DYNDRAFT": "auto"}
"""Options that run a script that does not import the extension."""


def read_version():
    if not UPSTREAM_SOURCE:
        return "1.3.0"
    text = Path(UPSTREAM_SOURCE, "tensorrt_llm/version.py").read_text()
    return re.search('__version__ = "(.*)"', text)[1]


def build_request_batch(lengths, *, rank=None, temperature=None, is_disaggregated=False):
    """Return requests that arrive together, with one `max_tokens` in `lengths` each."""
    prompts = [f"Count {index}/{length}:" for index, length in enumerate(lengths)]
    return [
        {
            "prompt": prompt,
            "max_tokens": length,
            "rank": rank,
            "temperature": temperature,
            "context_tokens": is_disaggregated and generate_greedy(prompt, 5),
        }
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


DRAINING_WAVE = build_request_batch(range(30, 174, 12))
"""A batch that shrinks from 12 requests to 1."""


@dataclass
class Run:
    outputs: list
    stats: list
    log: str
    records: list
    """For each rank, the simulated GPU's record of what it ran."""
    wave_tokens: list

    @property
    def steps(self):
        return self.records[0]["steps"]

    @property
    def shapes(self):
        return {(step["batch_size"], step["draft_len"]) for step in self.steps}

    def measure_goodputs(self):
        """Return the simulated tokens per second of each wave, prefill and drain included."""
        waves = [[]]
        for step in self.steps:
            if waves[-1] and step["starts_at"] > waves[-1][-1]["ends_at"] + 1:
                waves.append([])
            waves[-1].append(step)
        durations = [wave[-1]["ends_at"] - wave[0]["starts_at"] for wave in waves]
        return [
            count / duration for count, duration in zip(self.wave_tokens, durations, strict=True)
        ]

    def assert_graphs_used(self):
        """Assert that all ranks ran the same lengths, and that each decoding step had a graph."""
        for steps in zip(*(record["steps"] for record in self.records), strict=True):
            assert len({step["draft_len"] for step in steps}) == 1
            assert any(s["has_prefill"] for s in steps) or all(s["is_graph"] for s in steps), steps


class Host:
    """A working directory with a toy model, TensorRT-LLM and the wheel's .pth file."""

    def __init__(self, directory, env, wheel_directory):
        self.directory, self.env, self.toy = directory, dict(env), ToyConfig()
        self.model = str(directory / "model")
        paths = [str(directory / "site"), *([] if UPSTREAM_SOURCE else [str(FAKE_DIRECTORY)])]
        self.env[SETUP_VARIABLE] = (
            f"import site, sys\nsys.path[:0] = {paths!r}\n"
            f"site.addpackage({str(wheel_directory)!r}, 'trtllm_dyndraft.pth', set())\n"
        )
        self.set_version(read_version())
        self.set_toy()

    def set_version(self, version):
        info = self.directory / "site/tensorrt_llm-0.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
        script = "trtllm-serve = tensorrt_llm.commands.serve:main"
        (info / "entry_points.txt").write_text(f"[console_scripts]\n{script}\n")

    def set_toy(self, **changes):
        self.toy = replace(self.toy, **changes)
        self.toy.save(self.model)

    def inject_code(self, code):
        """Run `code` at the start of every process, ranks included."""
        self.env[SETUP_VARIABLE] += f"{code}\n"

    def break_auto(self, method, *, after):
        """Make a method of `AutoPolicy` raise from call number `after` on."""
        self.inject_code(
            "import itertools\n"
            "from trtllm_dyndraft.core.auto.policy import AutoPolicy as Policy\n"
            f"calls, original = itertools.count(), Policy.{method}\n"
            f"Policy.{method} = lambda *args: original(*args) if next(calls) < {after} else 1 / 0"
        )

    def build_args(self, decoding_type="Eagle3", *, max_batch_size=16, **spec):
        """Return the arguments of an `LLM` with few graphs. `spec` is its speculative config."""
        if decoding_type not in ("MTP", "SA", "NGram"):
            spec = {"speculative_model": self.model} | spec
        return {
            "max_batch_size": max_batch_size,
            "max_num_tokens": 1024,
            "max_seq_len": 2048,
            "cuda_graph_config": {
                "batch_sizes": [2**power for power in range(max_batch_size.bit_length())],
                "enable_padding": True,
            },
            "speculative_config": decoding_type
            and {"decoding_type": decoding_type, "max_draft_len": 4} | spec,
        }

    def write_file(self, name, content):
        path = self.directory / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def start_module(self, *argv, **env):
        log = self.write_file("log", "")
        return Process(argv, self.env | env, self.directory, log, log)

    def read_log(self):
        return (self.directory / "log").read_text()

    def run_module(self, *argv, fails=False, **env):
        """Run `python -m ...`, and return its standard output and error."""
        status = self.start_module(*argv, **env).wait(TIMEOUT_S)
        assert bool(status) == fails, self.read_log()[-6000:]
        return self.read_log()

    def run_script(self, code, **env):
        self.write_file("site/script.py", code)
        return self.run_module("script", **env)

    def run_job(self, args, waves, *, package="trtllm_dyndraft", **options):
        self.write_file("job.json", {"model": self.model, "args": args, "waves": waves})
        self.write_file("stats.jsonl", "")
        env = {"TRTLLM_DYNDRAFT_STATS_FILE": "stats.jsonl"} | options
        return self.run_module("tests.integration.trtllm.user_script", package, **env)

    def generate(self, args, waves, **options):
        """Run `waves` through one LLM. Greedy outputs must be those without speculation."""
        self.run_job(args, waves, **options)
        result = json.loads((self.directory / "result.json").read_text())
        requests = [request for wave in waves for request in wave]
        for request, output in zip(requests, result["outputs"], strict=True):
            if not request["temperature"]:
                assert output == generate_greedy(request["prompt"], request["max_tokens"])
        wave_tokens = [sum(request["max_tokens"] for request in wave) for wave in waves]
        return self.collect_run(**result, wave_tokens=wave_tokens)

    def get_failure_log(self, args, waves=(), **options):
        return self.run_job(args, waves, fails=True, **options)

    def collect_run(self, outputs=None, stats=None, wave_tokens=None):
        lines = (self.directory / "stats.jsonl").read_text().splitlines()
        paths = sorted(self.directory.glob("rank*.json"))
        records = [json.loads(path.read_text()) for path in paths]
        return Run(
            outputs, stats or list(map(json.loads, lines)), self.read_log(), records, wave_tokens
        )

    @contextmanager
    def run_server(self, *argv, port=None, **env):
        """Start a server on the loopback interface, and yield a function that sends it a wave."""
        if port is None:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
        env = {"TRTLLM_DYNDRAFT_STATS_FILE": "stats.jsonl"} | env
        server = self.start_module(*argv, "--host", "127.0.0.1", "--port", port, **env)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def is_healthy():
            with suppress(OSError):
                return port and opener.open(f"http://127.0.0.1:{port}/health")

        def complete_wave(wave):
            prompts, max_tokens = [request["prompt"] for request in wave], wave[0]["max_tokens"]
            body = {"model": "model", "prompt": prompts, "max_tokens": max_tokens}
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/completions",
                json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode(),
                {"Content-Type": "application/json"},
            )
            self.write_file(WAVE_SIZE_FILE, str(len(wave)))
            texts = [choice["text"] for choice in json.load(opener.open(request))["choices"]]
            # Token 0 is the end-of-sequence token, which a tokenizer may leave out of the text.
            assert [text.replace("\0", "") for text in texts] == [
                bytes(filter(None, generate_greedy(p, max_tokens))).decode() for p in prompts
            ]

        try:
            while not is_healthy():
                assert server.is_running(), self.read_log()[-6000:]
                if match := re.search(r"--port 0 selects port (\d+)", self.read_log()):
                    port = match[1]
                time.sleep(0.05)
            yield complete_wave
        finally:
            self.write_file(WAVE_SIZE_FILE, "1")
            server.send_signal(signal.SIGTERM)
            server.wait(TIMEOUT_S)

    def compute_goodputs(self, batch_size, decoding_type="Eagle3"):
        """Return the toy model's tokens per millisecond at each draft length, in closed form."""
        max_passes = {"DFlash": 1, "PARD": 1, "SA": 0}.get(decoding_type, 4)
        widths = [max(2 * k, 1) if decoding_type == "PARD" else k + 1 for k in range(5)]
        return {
            k: sum(self.toy.acceptance**position for position in range(k + 1))
            / self.toy.compute_step_ms(batch_size * widths[k], min(k, max_passes))
            for k in range(5)
        }

    def assert_auto_converged(self, run, batch_sizes=()):
        """Assert that auto varied the length, and ended on the best one at each batch size."""
        run.assert_graphs_used()
        assert len({draft_len for _, draft_len in run.shapes}) > 1
        assert "Auto failed" not in run.log
        for size in batch_sizes:
            draft_lens = [step["draft_len"] for step in run.steps if step["batch_size"] == size]
            late_lens, goodputs = draft_lens[len(draft_lens) // 2 :], self.compute_goodputs(size)
            assert goodputs[statistics.mode(late_lens)] > 0.99 * max(goodputs.values())
            assert sum(map(goodputs.get, late_lens)) / len(late_lens) > 0.97 * max(
                goodputs.values()
            )


IS_RC17_LAYOUT = Version(read_version()) < Version("1.3.0rc24")
needs_rc24 = pytest.mark.skipif(IS_RC17_LAYOUT, reason="older versions vary only EAGLE-3")
fake_only = pytest.mark.skipif(bool(UPSTREAM_SOURCE), reason="needs a layout or model of the fake")
