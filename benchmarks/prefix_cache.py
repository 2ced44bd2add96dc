"""Measures the prefix cache on a CPU: a later turn's first token, and the host cost of misses.

python -m benchmarks.prefix_cache
"""

import random
import time
from statistics import median

from trtllm_dyndraft import LLM, Eagle3DecodingConfig, SamplingParams
from trtllm_dyndraft.engine.kv_cache_manager import KVCacheManager
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.request import Request
from trtllm_dyndraft.engine.scheduler import Scheduler

MODEL, HEAD = "HuggingFaceTB/SmolLM2-135M-Instruct", "builtin:smollm2-135m"
BATCH_SIZE, PROMPT_LEN, OUTPUT_LEN, NUM_ROUNDS = 64, 1000, 250, 3


def measure_first_token_seconds():
    """Print the CPU time of the second turn's first token, under the same and another salt."""
    spec = Eagle3DecodingConfig(speculative_model=HEAD, max_draft_len=3)
    facts = " ".join(f"Order {number} ships on day {number % 28 + 1}." for number in range(165))
    messages = [{"role": "user", "content": f"{facts}\nDescribe these orders."}]
    with LLM(MODEL, engine="embedded", device="cpu", speculative_config=spec) as llm:

        def generate_reply(max_tokens, cache_salt):
            prompt = llm.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            return llm.generate(
                prompt, SamplingParams(max_tokens=max_tokens), cache_salt=cache_salt
            )

        reply = generate_reply(40, "hit").outputs[0].text
        messages += [{"role": "assistant", "content": reply}, {"role": "user"}]
        for index in range(NUM_ROUNDS):
            messages[-1]["content"] = f"{index} more things: on which day does order {index} ship?"
            for cache_salt in ("hit", f"miss {index}"):
                start_time = time.process_time()
                result = generate_reply(1, cache_salt)
                print(
                    f"{cache_salt}: {time.process_time() - start_time:.3f} s, with "
                    f"{result.cached_tokens} of {len(result.prompt_token_ids)} tokens cached"
                )


def measure_step_us(enable_block_reuse, num_steps=4000):
    """Return the scheduler's CPU time per step, with distinct prompts that keep evicting pages."""
    limits, rng = EngineLimits(BATCH_SIZE, 8192, 0, 0), random.Random(0)
    scheduler = Scheduler(limits, KVCacheManager(4096, 32, limits, enable_block_reuse), True)
    for _ in range(2 * BATCH_SIZE * num_steps // OUTPUT_LEN):
        prompt = rng.choices(range(128_000), k=PROMPT_LEN)
        max_len = PROMPT_LEN + rng.randint(OUTPUT_LEN // 2, 3 * OUTPUT_LEN // 2)
        request = Request(SamplingParams(), prompt, PROMPT_LEN, max_len, 0, 0, frozenset())
        scheduler.add_requests([request])
    start_time = time.process_time()
    for _ in range(num_steps):
        scheduler.admit_requests(0)
        scheduler.try_start_batch(batch := scheduler.schedule_batch(), 1, 0)
        scheduler.take_output()
        for request, _ in batch.decoding:
            request.append_tokens([0], [])
        scheduler.complete_batch(batch)
    return 1e6 * (time.process_time() - start_time) / num_steps


if __name__ == "__main__":
    rounds = [(measure_step_us(False), measure_step_us(True)) for _ in range(NUM_ROUNDS)]
    off_us, on_us = map(median, zip(*rounds, strict=True))
    print(f"host time per step without hits: {off_us:.0f} µs off, {on_us:.0f} µs on")
    measure_first_token_seconds()
