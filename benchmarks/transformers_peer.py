"""Times transformers' generation modes on a CPU, for `cpu.py`. The arguments are MODEL and DTYPE.

Each input line is the JSON of [prompts, batch_size, output_len]. Each output line maps the modes to
their output tokens/s.
"""

import itertools
import json
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

model_name, dtype = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
eos_id = tokenizer.eos_token_id


def generate_batch(prompts, **options):
    """Generate greedily, and return the number of output tokens up to each EOS."""
    batch = tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
    sequences = model.generate(**batch, do_sample=False, eos_token_id=eos_id, **options)
    outputs = sequences[:, batch["input_ids"].shape[1] :].tolist()
    return sum(ids.index(eos_id) + 1 if eos_id in ids else len(ids) for ids in outputs)


for line in sys.stdin:
    prompts, batch_size, output_len = json.loads(line)
    modes = {"generate": {}}
    if batch_size == 1:  # Prompt lookup supports no larger batch.
        modes["prompt lookup"] = {"prompt_lookup_num_tokens": 8}
    else:
        modes["static cache"] = {"cache_implementation": "static"}
    rates = {}
    for mode, options in modes.items():
        start_time = time.perf_counter()
        token_count = sum(
            generate_batch(batch, max_new_tokens=output_len, **options)
            for batch in itertools.batched(prompts, batch_size)
        )
        rates[f"transformers, {mode}"] = token_count / (time.perf_counter() - start_time)
    print(json.dumps(rates), flush=True)
