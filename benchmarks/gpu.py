"""The GPU figures of docs/benchmarks.md: random weights, and synthetic acceptance at chat rates.

    python benchmarks/gpu.py [CONFIG.yaml] OUTPUT_DIR [versus] [fixed] [http]

Run it from the repository's root. Each part writes OUTPUT_DIR/PART.json, for `bench report`.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

from over_http import run_server

from trtllm_dyndraft.bench.client_config import ClientConfig
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.report import StartupCost
from trtllm_dyndraft.bench.runner import load_llm
from trtllm_dyndraft.bench.serving import measure_serving
from trtllm_dyndraft.bench.sweep.plan import Plan
from trtllm_dyndraft.bench.sweep.sweep import Sweep
from trtllm_dyndraft.bench.sweep.tables import print_sweep
from trtllm_dyndraft.config.yaml_loader import load_config
from trtllm_dyndraft.paths import validate_output_paths

MODEL, CONFIG = "benchmarks/shapes/llama-3.1-8b", Path("benchmarks/llama-3.1-8b.yaml")
SHORT_PROMPTS, LONG_PROMPTS = Dataset(), Dataset(input_len=4096)
# For each concurrency, the fixed lengths around the fastest one on an H100.
FIXED_LENS = {1: "5-7", 4: "4-6", 16: "3,5,7", 24: "3-5", 64: "2-4", 100: "1-3", 256: "1-2"}
HTTP_CONCURRENCY, HTTP_WAVES = [64, 256], 2


def measure_versus(sweep, output_directory):
    """Run auto at the loads of `vllm_peer.py`."""
    options = {"acceptance": "chat", "min_requests": 24}
    plan = Plan(arms="auto,auto:chain", concurrency=[1, 4, 16, 64, 128, 256], **options)
    sweep.run(plan, SHORT_PROMPTS)
    sweep.run(Plan(arms="auto", concurrency=[3, 24], **options), LONG_PROMPTS)


def measure_fixed(sweep, output_directory):
    """Run auto against this engine's own fixed lengths."""
    for concurrency, lens in FIXED_LENS.items():
        plan = Plan(
            arms=f"auto,{lens}", concurrency=[concurrency], acceptance="chat", min_requests=8
        )
        sweep.run(plan, SHORT_PROMPTS)


def measure_http(sweep, output_directory):
    """Run the same prompts through the Python API, then stream them as text from a server."""
    plan = Plan(
        arms="auto", concurrency=HTTP_CONCURRENCY, acceptance="chat", waves=HTTP_WAVES, repeats=1
    )
    python_rates = {
        cell.load.concurrency: cell.total.output_tokens_per_s
        for cell in sweep.run(plan, SHORT_PROMPTS).cells
    }
    vocab_size = sweep.llm.vocab_size
    sweep.llm.shutdown()  # The server needs the GPU memory.

    with tempfile.TemporaryDirectory() as tokenizer_directory:
        write_tokenizer(tokenizer_directory, vocab_size)
        flags = ["--tokenizer", tokenizer_directory, "--set", "skip_tokenizer_init=false"]
        with run_server(MODEL, "--config", CONFIG, *flags) as url:

            def stream_requests(concurrency, output_json=None):
                options = {"num_prompts": HTTP_WAVES * concurrency, "vocab_size": vocab_size}
                config = ClientConfig(base_url=url, max_concurrency=concurrency)
                dataset = SHORT_PROMPTS.model_copy(update=options)
                return measure_serving(config, dataset, output_json=output_json)

            stream_requests(8)  # warm-up
            for concurrency, python_rate in python_rates.items():
                report = stream_requests(concurrency, output_directory / f"http{concurrency}.json")
                report.print_summary()
                ratio = report.output_tokens_per_s / python_rate
                print(f"HTTP over Python at concurrency {concurrency}: {ratio:.3f}", flush=True)


def write_tokenizer(directory, vocab_size):
    """Write a tokenizer that decodes each token id to one word."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(vocab_size)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


# They run in this order, because `http` shuts the engine down.
PARTS = {"versus": measure_versus, "fixed": measure_fixed, "http": measure_http}


def run_parts(output_directory, part_names):
    paths = {name: output_directory / f"{name}.json" for name in PARTS if name in part_names}
    validate_output_paths(paths.values(), [])
    with StartupCost.measure() as startup_cost:
        llm = load_llm(MODEL, load_config(CONFIG))
    with llm:
        auto_policy = llm.policy
        for name, path in paths.items():
            start_time = time.perf_counter()
            llm.set_draft_policy(auto_policy)  # `Sweep` reuses it, instead of profiling again.
            with Sweep(llm, path) as sweep:
                sweep.results.startups["engine"] = startup_cost
                PARTS[name](sweep, output_directory)
            print_sweep(sweep.results)
            print(f"{name} took {time.perf_counter() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    if sys.argv[1:] and sys.argv[1].endswith(".yaml"):
        CONFIG = Path(sys.argv.pop(1))
    if not sys.argv[1:] or not set(sys.argv[2:]) <= PARTS.keys():
        sys.exit(__doc__)
    run_parts(Path(sys.argv[1]), sys.argv[2:] or PARTS)
