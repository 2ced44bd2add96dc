"""Multi-turn and JSON workloads, on a tiny model in the embedded engine."""

import json

import pytest

from tests.byte_model import write_byte_model
from trtllm_dyndraft import LLM
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.offline import measure_latency, measure_throughput
from trtllm_dyndraft.bench.runner import SamplingOptions

GREEDY = SamplingOptions()


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(write_byte_model(tmp_path_factory.mktemp("bench")), max_batch_size=4) as llm:
        yield llm


def write_dataset(directory, *rows, **flags):
    (path := directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Dataset(dataset_path=str(path), **flags)


def test_a_later_turn_has_the_models_reply_and_hits_the_cache(llm, tmp_path):
    texts = {"human": "a" * 100, "gpt": "recorded", "user": "second"}
    row = {"conversations": [{"from": role, "value": text} for role, text in texts.items()]}
    dataset = write_dataset(tmp_path, row, max_turns=5, output_len=4)
    report = measure_throughput(llm, dataset, GREEDY, keep_outputs=True)
    first, second = report.outputs
    assert second.prompt == f"{first.prompt}{first.output}</s>[user]second</s>[assistant]"
    assert report.total_cached_tokens >= 64


def test_repeated_prompts_and_runs_do_not_hit_the_cache(llm, tmp_path):
    dataset = write_dataset(tmp_path, {"prompt": "a" * 100}, num_prompts=3, output_len=2)
    assert measure_throughput(llm, dataset, GREEDY, max_concurrency=1).total_cached_tokens == 0
    assert measure_latency(llm, dataset, GREEDY, num_iters=2).total_cached_tokens == 0


def test_a_schema_from_a_row_or_a_file_constrains_the_output(llm, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": {"b": 2}}', encoding="utf-8-sig")
    row = {"prompt": "a", "json_schema": json.dumps({"const": {"a": 1}})}
    for flags, expected in [({}, '{"a": 1}'), ({"json_schema": str(path)}, '{"b": 2}')]:
        dataset = write_dataset(tmp_path, row, **flags)
        (text,) = measure_throughput(llm, dataset, GREEDY, keep_outputs=True).outputs
        assert text.output.removesuffix("</s>") == expected


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"response_format": {"type": "xml"}}, {}, "line 1.*response_format is invalid"),
        ({"json_schema": "{"}, {}, "line 1.*json_schema is invalid"),
        ({"json_schema": {"type": "object"}}, {"ignore_eos": True}, "--ignore-eos"),
        ({}, {"max_turns": 2, "chat_template": False}, "--max-turns needs the chat template"),
    ],
)
def test_an_invalid_workload_is_reported(tmp_path, fields, flags, message):
    with pytest.raises(ValueError, match=message):
        write_dataset(tmp_path, {"prompt": "a"} | fields, **flags).draw_samples(1)
