"""Measure vLLM 0.26 at the loads of `gpu.py versus`, as rows for `bench report --peer`.

    python benchmarks/vllm_peer.py --output vllm.jsonl [--quantization fp8] [--kv_cache_dtype fp8]
    python benchmarks/vllm_peer.py 3 chat:256:1,4,16 hard:256:256 5 chat:4096:3

A draft length is followed by its loads, each ACCEPTANCE:PROMPT_TOKENS:CONCURRENCIES. Engines take
minutes to start, so they start in pairs, which must fit on the GPU together, and are then measured
one at a time. Each run is one row. Rows are printed, and --output also saves them, with the rules
of `bench --output-json`. trtllm_dyndraft must be installed, or on PYTHONPATH.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import queue
import random
import sys
import time
from pathlib import Path

DEFAULT_LOADS = """
    5 chat:256:1,4,16 chat:4096:3,24
    2 chat:256:64,128,256
    3 chat:256:4,16,64,128 chat:4096:24
    1 chat:256:128,256
    4 chat:256:4,16,64 chat:4096:24
    6 chat:256:1,4,16 chat:4096:3,24
"""
SHAPES = Path(__file__).parent / "shapes"
OUTPUT_TOKENS, MIN_REQUESTS, MIN_RUNS = 256, 24, 3
KV_BYTES_PER_TOKEN = 33 * 4096
RATES = {
    "chat": [0.75, 0.54, 0.38, 0.26, 0.18, 0.125, 0.087, 0.06],
    "easy": [0.9**position for position in range(1, 9)],
    "hard": [0.35**position for position in range(1, 9)],
}
_REQUEST_IDS = itertools.count()

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_USE_FLASHINFER_SAMPLER="0",
    VLLM_LOGGING_STREAM="ext://sys.stderr",
)


def start_engine(draft_len, loads, engine_options):
    from vllm import LLM

    max_concurrency = max(concurrency for _, _, concurrency in loads)
    num_tokens = max(
        concurrency * (length + OUTPUT_TOKENS + 16) for _, length, concurrency in loads
    )
    return LLM(
        model=str(SHAPES / "llama-3.1-8b"),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=max(length for _, length, _ in loads) + 2 * OUTPUT_TOKENS,
        max_num_seqs=max_concurrency,
        enable_prefix_caching=False,
        worker_cls="vllm_worker.PeerWorker",
        kv_cache_memory_bytes=KV_BYTES_PER_TOKEN * max(num_tokens, 4096),
        gpu_memory_utilization=0.25,  # With the cache's size given, only a check at start-up.
        # By default, a large batch with drafts would fall outside its CUDA graphs.
        compilation_config={
            "max_cudagraph_capture_size": max(max_concurrency * (draft_len + 1), 512)
        },
        speculative_config={
            "method": "eagle3",
            "model": str(SHAPES / "llama-3.1-8b-eagle3"),
            "num_speculative_tokens": draft_len,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": RATES["chat"][:draft_len],
        },
        **engine_options,
    )


def run_batch(llm, concurrency, prompt_tokens, output_tokens):
    """Run one batch. Return its seconds, and (tokens, seconds) of each step of the full batch."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(
        temperature=0,
        max_tokens=output_tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
    prompts = [random.choices(range(128_000), k=prompt_tokens) for _ in range(concurrency)]
    engine, started_ids, num_finished, full_steps = llm.llm_engine, set(), 0, []
    start_time = last_time = time.perf_counter()
    for prompt in prompts:
        request_id = str(next(_REQUEST_IDS))
        engine.add_request(request_id, {"type": "token", "prompt_token_ids": prompt}, params)
    while num_finished < concurrency:
        if outputs := engine.step():
            previous_time, last_time = last_time, time.perf_counter()
            num_finished += sum(output.finished for output in outputs)
            if len(started_ids) == concurrency and not num_finished:
                num_tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
                full_steps.append((num_tokens, last_time - previous_time))
            started_ids |= {output.request_id for output in outputs}
    return last_time - start_time, full_steps


def measure_loads(llm, draft_len, loads, row_queue):
    for acceptance, prompt_tokens, concurrency in loads:
        rates = RATES[acceptance][:draft_len]
        llm.collective_rpc("set_rates", args=(rates,))
        run_batch(llm, concurrency, min(prompt_tokens, 8192 // concurrency), 12)
        for _ in range(max(-(-MIN_REQUESTS // concurrency), MIN_RUNS)):
            duration_s, steps = run_batch(llm, concurrency, prompt_tokens, OUTPUT_TOKENS)
            tokens, seconds = zip(*steps, strict=True)
            row = {
                "k": draft_len,
                "rates": rates,
                "prompt_tokens": prompt_tokens,
                "output_tokens": OUTPUT_TOKENS,
                "concurrency": concurrency,
                "tokens_per_s": concurrency * OUTPUT_TOKENS / duration_s,
                "decode_tokens_per_s": sum(tokens) / sum(seconds),
                "decode_step_ms": 1000 * sum(seconds) / len(seconds),
            }
            row_queue.put(row)


def run_engine_process(draft_len, loads, engine_options, barrier, gpu_lock, row_queue):
    try:
        llm = start_engine(draft_len, loads, engine_options)
    finally:
        barrier.wait()
    with gpu_lock:  # A shutdown would also disturb the other engine's measurement.
        try:
            measure_loads(llm, draft_len, loads, row_queue)
        finally:
            llm.llm_engine.engine_core.shutdown()


def parse_engines(arguments):
    engines = []
    for argument in arguments:
        if argument.isdecimal():
            engines.append((int(argument), []))
        else:
            name, length, concurrencies = argument.split(":")
            engines[-1][1].extend(
                (name, int(length), int(concurrency)) for concurrency in concurrencies.split(",")
            )
    return engines


def generate_rows(engines, **engine_options):
    """Yield each row as it is measured. Raise at the end if an engine's process failed."""
    context, failed_count = multiprocessing.get_context("spawn"), 0
    row_queue = context.Queue()
    for index in range(0, len(engines), 2):
        pair = engines[index : index + 2]
        shared = engine_options, context.Barrier(len(pair)), context.Lock(), row_queue
        processes = [
            context.Process(target=run_engine_process, args=(*engine, *shared)) for engine in pair
        ]
        for process in processes:
            process.start()
        try:
            while any(process.is_alive() for process in processes) or not row_queue.empty():
                with contextlib.suppress(queue.Empty):
                    yield row_queue.get(timeout=1)
        finally:
            for process in processes:
                process.terminate()
                process.join()
        failed_count += sum(process.exitcode != 0 for process in processes)
    if failed_count:
        raise RuntimeError(f"{failed_count} of {len(engines)} vLLM engines failed")


def save_rows(rows, path):
    """Print `rows` and save them to `path`, as JSON lines."""
    from trtllm_dyndraft.bench.recorder import ResultRecorder
    from trtllm_dyndraft.bench.report import Report

    class PeerRows(Report):
        lines: list[str]

        def to_json(self):
            header = [json.dumps({"partial_reason": self.partial_reason})]
            return "\n".join([*(header if self.partial_reason else []), *self.lines, ""])

        def print_summary(self):
            """Each row has been printed already."""

    lines = []
    recorder = ResultRecorder(path, lambda: PeerRows(lines=lines) if lines else None)
    with recorder.record():
        for row in rows:
            lines.append(json.dumps(row))
            print(lines[-1], flush=True)
            recorder.save_checkpoint()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--kv_cache_dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("arguments", nargs="*", default=DEFAULT_LOADS.split())
    options = parser.parse_args()
    if not options.arguments[0].isdecimal():
        sys.exit(__doc__)
    measured_rows = generate_rows(
        parse_engines(options.arguments),
        quantization=options.quantization,
        kv_cache_dtype=options.kv_cache_dtype,
    )
    with contextlib.closing(measured_rows):
        save_rows(measured_rows, options.output)
