"""Schema-constrained extraction at batch 1: SmolLM2-135M-Instruct on a CPU, real acceptance.

    OMP_NUM_THREADS=1 python benchmarks/structured_output.py

Run it from the repository's root. Speculation alternates with none, and each prompt runs once per
arm. Rates are output tokens per second of process CPU time, prefill included.
"""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trtllm_dyndraft import GuidedDecodingParams, SamplingParams
from trtllm_dyndraft.bench.runner import load_llm
from trtllm_dyndraft.bench.tables import format_number, print_table
from trtllm_dyndraft.config.yaml_loader import load_config

MODEL, CONFIG = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("benchmarks/smollm2.yaml")
FORMATS = {
    "flexible": {},
    "fixed": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
}


class Contact(BaseModel, extra="forbid"):
    first_name: str
    last_name: str
    job_title: str
    company: str
    email_address: str


class Order(BaseModel, extra="forbid"):
    order_id: int
    customer_name: str
    product_name: str
    quantity: int
    shipping_method: Literal["standard", "express"]
    is_paid: bool


class Location(BaseModel, extra="forbid"):
    venue: str
    city: str


class Event(BaseModel, extra="forbid"):
    event_name: str
    day_of_week: str
    location: Location
    attendee_count: int


DOCUMENTS = [
    (Contact, "Maria Lopez is a data engineer at Northwind. Write to her at maria@example.com."),
    (Order, "Order 4812: Tom Becker paid for 3 desk lamps, and asked for express shipping."),
    (Event, "The Spring Book Fair is on Saturday at the Town Hall in Leeds. 250 people attend."),
    (Contact, "I am Kenji Sato, the sales manager of Blue Harbor Foods (k.sato@example.org)."),
    (Order, "Amina Yusuf wants 12 notebooks by standard mail. Her order, 977, is not paid yet."),
    (Event, "On Monday, 40 developers meet at the Central Library in Denver for Python Night."),
]


def create_prompt(llm, model, document):
    content = f"Extract {', '.join(model.model_fields)} from this text as JSON.\n\n{document}"
    text = llm.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    return llm.tokenizer.encode(text, add_special_tokens=False)


def measure_format(llms, options):
    """Return each arm's totals of CPU seconds, tokens and steps."""
    totals = {arm: Counter() for arm in llms}
    for model, document in DOCUMENTS:
        schema = model.model_json_schema() | {"x-guidance": options}
        params = SamplingParams(max_tokens=128, guided_decoding=GuidedDecodingParams(json=schema))
        texts = set()
        for arm, llm in llms.items():
            prompt = create_prompt(llm, model, document)
            start_time = time.process_time()
            (output,) = llm.generate(prompt, params).outputs
            seconds, stats = time.process_time() - start_time, llm.get_stats()
            totals[arm].update(seconds=seconds, tokens=len(output.token_ids), steps=len(stats))
            texts.add(output.text)
        (text,) = texts  # Both arms give the same text.
        if output.finish_reason == "stop":
            model.model_validate(json.loads(text))
    return totals


def run_benchmark():
    config, rows = load_config(CONFIG), []
    for name, options in FORMATS.items():  # New engines, so that no prompt is in a prefix cache.
        with (
            load_llm(MODEL, config | {"speculative_config": None}) as baseline,
            load_llm(MODEL, config) as llm,
        ):
            totals = measure_format({"off": baseline, "auto": llm}, options)
        for arm, total in totals.items():
            values = (
                total["tokens"] / total["seconds"],
                total["tokens"] / total["steps"],
                totals["off"]["seconds"] / total["seconds"],
            )
            rows.append([name, arm, *map(format_number, values)])
    header = ["Whitespace", "Speculation", "Tokens/s", "Tokens/step", "Speedup"]
    print_table("Schema-constrained extraction", header, rows)


if __name__ == "__main__":
    run_benchmark()
