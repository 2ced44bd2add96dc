"""The CPU figures of docs/benchmarks.md: SmolLM2-135M-Instruct, real prompts and real acceptance.

    python benchmarks/cpu.py DATA_DIR OUTPUT_DIR [peer] [fixed] [--dtype bfloat16]

Run it from the repository's root. DATA_DIR holds mt_bench.jsonl. Each part writes
OUTPUT_DIR/PART.json.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from over_http import run_server

from trtllm_dyndraft.bench.client_config import ClientConfig
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.offline import measure_throughput
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.report import Report
from trtllm_dyndraft.bench.runner import SamplingOptions, draw_samples, load_llm
from trtllm_dyndraft.bench.serving import measure_serving
from trtllm_dyndraft.bench.sweep.plan import Plan
from trtllm_dyndraft.bench.sweep.sweep import Sweep
from trtllm_dyndraft.bench.sweep.tables import print_sweep
from trtllm_dyndraft.bench.tables import format_number, print_partial_notice, print_table
from trtllm_dyndraft.config.yaml_loader import load_config
from trtllm_dyndraft.paths import validate_output_paths

MODEL, CONFIG = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("benchmarks/smollm2.yaml")
OUTPUT_LEN = 64
FIXED_LENS = {1: "0,2-4", 8: "0-2", 32: "0-1"}  # by batch size
PEER_NUM_PROMPTS = {1: 2, 8: 8}  # by batch size, in each round
PEER_ROUND_COUNT = 3
INITIAL_ENVIRONMENT = dict(os.environ)  # Loading the engine sets variables that tune PyTorch.


class PeerReport(Report):
    dtype: str
    rounds: dict[int, list[dict[str, float]]]
    """The output tokens/s of each implementation, by batch size and round."""

    def print_summary(self):
        print_partial_notice(self)
        rows = []
        for batch_size, rounds in self.rounds.items():
            for name in rounds[0]:
                rates = [round_rates[name] for round_rates in rounds]
                values = map(format_number, (median(rates), min(rates), max(rates)))
                rows.append([name, str(batch_size), *values])
        header = ["Implementation", "Batch", "Median", "Min", "Max"]
        print_table(f"Output tokens/s in {self.dtype}", header, rows)


def measure_peer(llm, dataset, output_path):
    """Alternate the Python API, the server and transformers, since a shared CPU's speed drifts."""
    dtype, rounds = llm.config.dtype, {}
    recorder = ResultRecorder(
        output_path, lambda: PeerReport(dtype=dtype, rounds=rounds) if rounds else None
    )
    # In one process, each side's threads and kernel caches would slow the other.
    command = [sys.executable, "benchmarks/transformers_peer.py", MODEL, dtype]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        recorder.record(),
        subprocess.Popen(command, env=INITIAL_ENVIRONMENT, **pipes) as peer,
        run_server(MODEL, "--config", CONFIG, "--set", f"dtype={dtype}") as url,
    ):

        def measure_round(batch_size, **options):
            options["num_prompts"] = count = PEER_NUM_PROMPTS[batch_size]
            data = dataset.model_copy(update=options)
            prompts = [sample.prompt for sample in draw_samples(llm, data, count)]
            print(json.dumps([prompts, batch_size, data.output_len]), file=peer.stdin, flush=True)
            rates = json.loads(peer.stdout.readline())
            client_config = ClientConfig(base_url=url, max_concurrency=batch_size)
            for name, report in (
                ("auto, Python", measure_throughput(llm, data, SamplingOptions(), batch_size)),
                ("auto, HTTP", measure_serving(client_config, data)),
            ):
                if report.errors:
                    raise RuntimeError(f"{name}: requests failed: {report.errors}")
                rates[name] = report.output_tokens_per_s
            return rates

        for batch_size in PEER_NUM_PROMPTS:
            measure_round(batch_size, output_len=4)  # warm-up
        for seed in range(1, PEER_ROUND_COUNT + 1):
            for batch_size in PEER_NUM_PROMPTS:
                rates = measure_round(batch_size, seed=seed)
                rounds.setdefault(batch_size, []).append(rates)
                recorder.save_checkpoint()
    recorder.result.print_summary()


def measure_fixed(llm, dataset, output_path):
    """Run auto against this engine's own fixed lengths."""
    with Sweep(llm, output_path) as sweep:
        for batch_size, lens in FIXED_LENS.items():
            sweep.run(Plan(arms=f"auto,{lens}", concurrency=[batch_size], min_requests=6), dataset)
    print_sweep(sweep.results)


# They run in this order, because `peer` needs the policy with which the engine starts.
PARTS = {"peer": measure_peer, "fixed": measure_fixed}


def run_parts(data_directory, output_directory, part_names, dtype):
    paths = {name: output_directory / f"{name}.json" for name in PARTS if name in part_names}
    validate_output_paths(paths.values(), [])
    dataset = Dataset(dataset_path=str(data_directory / "mt_bench.jsonl"), output_len=OUTPUT_LEN)
    dataset.validate_rows()
    with load_llm(MODEL, load_config(CONFIG) | {"dtype": dtype}) as llm:
        for name, path in paths.items():
            PARTS[name](llm, dataset, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    run_parts(
        options.data_directory, options.output_directory, options.parts or PARTS, options.dtype
    )
