"""The step time of 64 requests with and without a JSON schema, on a GPU.

    python benchmarks/guided_step_time.py TOKENIZER

Run it from the repository's root. The model has Llama-3.1-8B's shape and random weights. Requests
spend most steps inside a string, where nearly every draft token is allowed and needs a mask.
"""

import sys
from pathlib import Path
from statistics import median

import numpy as np

from trtllm_dyndraft import SamplingParams
from trtllm_dyndraft.bench.runner import load_llm
from trtllm_dyndraft.config.yaml_loader import load_config

MODEL, CONFIG = "benchmarks/shapes/llama-3.1-8b", Path("benchmarks/llama-3.1-8b.yaml")
BATCH_SIZE, DRAFT_LEN, ROUND_COUNT = 64, 3, 3
SCHEMA = {
    "type": "object",
    "properties": {"summary": {"type": "string"}},
    "required": ["summary"],
    "x-guidance": {"whitespace_flexible": False},
}


def measure_step_ms(llm, guide):
    """Return the median interval between full decode steps, host time included."""
    prompts = np.random.default_rng().integers(llm.vocab_size, size=(BATCH_SIZE, 128)).tolist()
    params = SamplingParams(max_tokens=128, ignore_eos=True, guided_decoding=guide)
    llm.generate(prompts, params, use_tqdm=False)
    timestamps = [
        entry["timestamp"]
        for entry in llm.get_stats()
        if entry["numDecoding"] == BATCH_SIZE and entry["usedCudaGraph"]
    ]
    return 1000 * median(np.diff(timestamps))


def run_benchmark(tokenizer):
    config = load_config(CONFIG)
    spec = {
        key: config["speculative_config"][key] for key in ("decoding_type", "speculative_model")
    }
    config |= {
        "tokenizer": tokenizer,
        "skip_tokenizer_init": False,
        "max_batch_size": BATCH_SIZE,
        "speculative_config": spec | {"max_draft_len": DRAFT_LEN},
    }
    with load_llm(MODEL, config) as llm:
        for _ in range(ROUND_COUNT):
            free_ms, guided_ms = (measure_step_ms(llm, guide) for guide in (None, {"json": SCHEMA}))
            print(f"{free_ms:.2f} ms free, {guided_ms:.2f} ms guided: {guided_ms / free_ms:.3f}x")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    run_benchmark(sys.argv[1])
