"""The tuning rules, on an 8B model with an H100's measured GEMM latencies."""

import copy
import json
from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.schedule import get_draft_len_for_batch_size
from trtllm_dyndraft.core.auto.cost_model import Timing
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.core.shapes import BatchDescriptor
from trtllm_dyndraft.tune.base_config import validate_base_config
from trtllm_dyndraft.tune.constraints import TuningConstraints
from trtllm_dyndraft.tune.context import TuningContext
from trtllm_dyndraft.tune.export import format_yaml
from trtllm_dyndraft.tune.hardware import parse_hardware
from trtllm_dyndraft.tune.measurements import Measurements, load_measurements
from trtllm_dyndraft.tune.model_size import ModelSize
from trtllm_dyndraft.tune.performance_model import PerformanceModel
from trtllm_dyndraft.tune.schedule import optimize_schedule, select_graph_batch_sizes
from trtllm_dyndraft.tune.tuner import apply_rules, build_context

CHAT, HARD = [0.75, 0.54, 0.38, 0.26, 0.18, 0.125], [0.35**i for i in range(1, 7)]
SIZES = [1, 2, 4, *range(8, 129, 8), 192, 256]
GEMM_MS = {1: 5.5, 64: 5.8, 128: 6.1, 192: 6.3, 256: 7, 288: 8.6, 320: 8.1, 384: 9.3, 448: 15}
GEMM_MS |= {512: 11.7, 1024: 23, 2048: 46}
PREFILL_TOKEN_MS = 0.022
LLAMA_8B = ModelSize(16_060_522_496, 131_072, 32, 8, 131_072)
LLAMA_70B = ModelSize(141_107_412_992, 327_680, 64, 8, 131_072)
DRAFTER = {"decoding_type": "Eagle3", "speculative_model": "head", "max_draft_len": 6}
LENGTHS = {"input_len": 256, "output_len": 256}


def get_true_step_ms(size, k, context_len=384):
    gemm_ms = np.interp(size * (k + 1), list(GEMM_MS), list(GEMM_MS.values()))
    return gemm_ms + 0.29 * k + size * context_len * 131_072 / 3e9


def get_true_goodput(size, k, rates):
    return 1000 * size * (1 + sum(rates[:k])) / get_true_step_ms(size, k)


PROFILE = Profile(
    identity={"model": "llama", "device": "H100"},
    timings=[
        Timing(
            shape=BatchDescriptor(size, k),
            context_len=context,
            step_ms=get_true_step_ms(size, k, context),
        )
        for size in SIZES
        for k in range(7)
        for context in (256, 512)
    ],
    acceptance_rates=CHAT,
)


def run_tuner(base=None, rates=CHAT, model=LLAMA_8B, hardware="8xH100", **flags):
    constraints, profile = (
        TuningConstraints(**flags),
        PROFILE.model_copy(update={"acceptance_rates": rates}),
    )
    perf_model = PerformanceModel(
        profile, constraints.input_len, constraints.output_len, PREFILL_TOKEN_MS
    )
    base = validate_base_config({"speculative_config": DRAFTER, **(base or {})})
    return apply_rules(
        TuningContext(base, constraints, perf_model, parse_hardware(hardware), model)
    )


def get_schedule(result):
    return result.config["speculative_config"]["draft_len_schedule"]


@pytest.mark.parametrize("rates", [CHAT, HARD])
def test_the_schedule_is_near_the_best_fixed_length_and_so_is_its_prediction(rates):
    result = run_tuner(rates=rates, allow_off=True, **LENGTHS)
    for size in (1, 4, 16, 64, 128, 256):
        k = get_draft_len_for_batch_size(get_schedule(result), size)
        assert get_true_goodput(size, k, rates) > 0.97 * max(
            get_true_goodput(size, n, rates) for n in range(7)
        )
        predicted = result.context.perf_model.predict_goodput(size, k)
        assert predicted == pytest.approx(get_true_goodput(size, k, rates), rel=0.03)


class TablePerformanceModel:
    """A performance model that reads its step latencies from `times`."""

    def __init__(self, times):
        self.predict_step_ms = lambda size, k: times[3 * (size.bit_length() - 1) + k]
        self.predict_goodput = lambda size, k: size * (1 + k / 2) / self.predict_step_ms(size, k)


@settings(max_examples=60)
@given(st.lists(st.floats(1, 4), min_size=12, max_size=12), st.booleans())
def test_the_schedule_has_the_minimum_loss_of_all_non_increasing_tables(times, is_padded):
    perf_model, sizes = TablePerformanceModel(times), [1, 2, 4, 8]

    def compute_loss(schedule):
        graph_sizes = select_graph_batch_sizes(perf_model, sizes, schedule) if is_padded else sizes
        total = 0
        for size in sizes:
            k, padded = (
                get_draft_len_for_batch_size(schedule, size),
                min(n for n in graph_sizes if n >= size),
            )
            best = max(perf_model.predict_goodput(size, n) for n in range(3))
            total += max(1 - perf_model.predict_goodput(padded, k) * size / padded / best, 0) ** 2
        return total

    tables = (
        dict(zip(sizes, ks, strict=True)) for ks in combinations_with_replacement([2, 1, 0], 4)
    )
    schedule = optimize_schedule(perf_model, sizes, range(3), is_padded)
    assert compute_loss(schedule) == pytest.approx(min(map(compute_loss, tables)))
    assert all(a > b for a, b in pairwise(schedule.values()))
    assert max(schedule) == 8


def test_only_tensorrt_llm_excludes_length_zero_without_allow_off():
    stock = run_tuner(rates=HARD, **LENGTHS)
    assert min(get_schedule(stock).values()) == 1
    assert "--allow-off" in " ".join(stock.list_notes())
    assert get_schedule(run_tuner(rates=HARD, allow_off=True, **LENGTHS))[256] == 0
    assert get_schedule(run_tuner(rates=HARD, server="vllm", **LENGTHS))[256] == 0


def test_a_drafter_without_a_gain_is_removed():
    assert "speculative_config" not in yaml.safe_load(
        format_yaml(run_tuner(rates=[0.0], allow_off=True))
    )


def test_the_yaml_has_only_upstreams_keys_and_the_base_is_unchanged():
    extension_keys = {"draft_len_schedule": "auto", "auto_config": {"branches": False}}
    extension_keys |= {"rejection_sample_method": "block", "quantize_drafter": True}
    base = {
        "engine": "embedded",
        "moe_config": {"backend": "TRTLLM"},
        "cuda_graph_config": {"max_batch_size": 16},
        "kv_cache_config": {"dtype": "auto"},
        "speculative_config": DRAFTER | extension_keys | {"max_total_draft_tokens": 32},
    }
    before = copy.deepcopy(base)
    written = yaml.safe_load(format_yaml(run_tuner(base, concurrency=100, **LENGTHS)))
    assert base == before
    assert written["speculative_config"].keys() == {*DRAFTER, "draft_len_schedule"}
    assert (written["moe_config"], written["kv_cache_config"]["dtype"]) == (
        base["moe_config"],
        "auto",
    )
    config = EngineConfig(model="m", **written)  # It has upstream's rules, and no key "engine".
    assert max(config.speculative_config.schedule) == config.max_batch_size == 100
    assert set(config.speculative_config.schedule) <= set(config.cuda_graph_config.batch_sizes)


def test_the_yaml_keeps_rejection_sampling_and_a_builtin_head(caplog):
    settings = {"rejection_sample_method": "standard", "speculative_model": "builtin:smollm2-135m"}
    result = run_tuner({"device": "cpu", "speculative_config": DRAFTER | settings})
    written = yaml.safe_load(format_yaml(result))
    assert written["speculative_config"]["use_rejection_sampling"] is True
    assert written["speculative_config"]["speculative_model"] == "builtin:smollm2-135m"
    assert "device" not in written
    assert caplog.messages[-1].endswith("does not know them: device='cpu'")


def test_each_reason_is_given_under_the_key_that_it_sets():
    text = format_yaml(run_tuner(**LENGTHS))
    comments = [line for line in text.splitlines() if line.startswith("#")]
    assert len(comments) == 6
    assert all(text.count(comment.split()[1]) == 2 for comment in comments)


def test_a_null_in_the_base_is_the_same_as_no_key():
    keys = ("max_batch_size", "max_num_tokens", "tensor_parallel_size", "kv_cache_config")
    assert run_tuner(dict.fromkeys(keys)).recommendations == run_tuner().recommendations


def test_quoted_values_in_the_base_are_converted():
    plain = {"max_seq_len": 4096, "tensor_parallel_size": 2, "enable_chunked_prefill": False}
    quoted = {key: str(value).lower() for key, value in plain.items()}
    assert run_tuner(quoted, **LENGTHS).config == run_tuner(plain, **LENGTHS).config


@pytest.mark.parametrize("key", ["kv_cache_config", "cuda_graph_config", "max_seq_len"])
def test_a_value_of_the_wrong_type_in_the_base_is_named(key):
    with pytest.raises(ValueError, match=key):
        run_tuner({key: "large"})


def test_a_boolean_is_not_read_as_a_size():
    with pytest.raises(ValueError, match=r"base\.yaml: max_batch_size=True: expected a number"):
        validate_base_config({"max_batch_size": True}, "base.yaml")


def test_a_likely_typo_in_the_base_gets_a_warning_and_a_key_of_upstreams_none(caplog):
    config = run_tuner({"max_batchsize": 4, "sparse_attention_config": {"algorithm": "dsa"}}).config
    assert {"max_batchsize", "sparse_attention_config"} <= config.keys()
    (warning,) = caplog.messages
    assert "'max_batchsize'" in warning and "'max_batch_size'" in warning


def test_max_num_tokens_grows_for_drafts_that_the_default_would_not_hold():
    config = run_tuner(rates=[1.0] * 6, concurrency=2048).config
    assert config["max_num_tokens"] >= 2048 * (1 + config["speculative_config"]["max_draft_len"])


def test_vllm_and_ngram_get_the_same_lengths_in_their_own_formats():
    result = run_tuner(server="vllm", **LENGTHS)
    written = yaml.safe_load(format_yaml(result))
    ranges = json.loads(written["speculative-config"])["num_speculative_tokens_per_batch_size"]
    by_size = [k for first, last, k in ranges for _ in range(first, last + 1)]
    assert by_size == [get_draft_len_for_batch_size(get_schedule(result), n) for n in range(1, 257)]
    assert written["max-num-seqs"] == 256

    result = run_tuner({"speculative_config": {"decoding_type": "NGram", "max_draft_len": 4}})
    from_size = yaml.safe_load(format_yaml(result))["speculative_config"]["draft_len_schedule"]
    for size in range(1, 300):
        k = from_size[max(first for first in from_size if first <= size)]
        assert k == get_draft_len_for_batch_size(get_schedule(result), size)
        assert k == get_draft_len_for_batch_size(
            from_size, size
        )  # As the embedded engine reads it.


def test_a_graph_size_slower_than_a_larger_one_is_omitted():
    perf_model = PerformanceModel(PROFILE, 256, 256)
    assert select_graph_batch_sizes(perf_model, [96, 112, 128], {128: 3}) == [96, 128]
    assert select_graph_batch_sizes(perf_model, [96, 112, 128], {112: 3, 128: 2}) == [
        96,
        112,
        128,
    ]


@pytest.mark.parametrize(
    ("model", "hardware", "flags", "expected"),
    [
        (LLAMA_8B, "8xH100", {}, 1),
        (LLAMA_70B, "8xH100", {}, 2),
        (LLAMA_70B, "8xH100", {"concurrency": 256, **LENGTHS}, 4),
        (LLAMA_70B, "8xL4", {}, 8),
        (LLAMA_70B, "1xH100", {}, None),
        (LLAMA_8B, "3xCPU 64GB", {"server": "vllm"}, 2),
        (LLAMA_8B, "3xCPU 64GB", {}, None),
    ],
)
def test_tensor_parallelism_follows_the_declared_hardware(model, hardware, flags, expected):
    config = run_tuner(model=model, hardware=hardware, **flags).config
    assert config.get("tensor_parallel_size") == expected


def test_a_rule_with_a_missing_input_names_it_and_overrides_nothing():
    result = run_tuner(hardware="Mystery X1", target_qps=5)
    for name in ("tensor_parallel_size", "free_gpu_memory_fraction"):
        assert "the memory of Mystery X1 is unknown" in result.recommendations[name].reason
    for name in ("max_num_tokens", "replicas"):
        assert result.recommendations[name].reason == "needs --input-len and --output-len"
    assert result.config.keys() == {"speculative_config", "max_batch_size", "cuda_graph_config"}


def test_kv_memory_limits_the_batch_and_replicas_take_the_rest():
    result = run_tuner(hardware="1xH100", concurrency=256, input_len=8000, output_len=192)
    free = 80e9 - LLAMA_8B.weight_bytes
    assert result.config["max_batch_size"] == (free - 4 * 2**30) // (8192 * 131_072) == 55
    assert result.config["kv_cache_config"] == {"free_gpu_memory_fraction": 0.93}
    assert result.recommendations["replicas"].value == 5


def test_max_num_tokens_holds_the_drafts_and_a_prompt_or_without_chunking_the_context():
    flags = {"concurrency": 4, "input_len": 1000, "output_len": 256}
    chunked = run_tuner(**flags).config
    assert 4 * (1 + chunked["speculative_config"]["max_draft_len"]) + 1000 == 1024
    assert (chunked["max_num_tokens"], chunked["enable_chunked_prefill"]) == (1024, True)
    whole = run_tuner({"enable_chunked_prefill": False, "max_seq_len": 4096}, **flags).config
    assert (whole["max_num_tokens"], whole["enable_chunked_prefill"]) == (4096 + 256, False)


def test_replicas_cover_the_target_rate_with_headroom():
    result = run_tuner(concurrency=64, target_qps=400, **LENGTHS)
    seconds = 64 * 256 / get_true_goodput(64, 3, CHAT) + 64 * 256 * PREFILL_TOKEN_MS / 1000
    assert result.recommendations["replicas"].value == np.ceil(400 / (0.8 * 64 / seconds)) == 10


def test_an_sla_limits_the_batch_to_the_largest_that_meets_it():
    result = run_tuner(concurrency=256, max_tpot_ms=5, **LENGTHS)
    size = result.config["max_batch_size"]
    assert (
        result.context.predict_steady_state(size).tpot_ms
        <= 5
        < result.context.predict_steady_state(size + 8).tpot_ms
    )
    assert max(get_schedule(result)) == size
    assert "cannot be met by one replica" in next(result.list_notes())


def test_an_impossible_sla_is_reported_with_the_nearest_one():
    note = next(run_tuner(max_tpot_ms=1, **LENGTHS).list_notes())
    tpot_ms = 1000 / max(get_true_goodput(1, k, CHAT) for k in range(7))
    assert note.startswith("The SLA cannot be met")
    assert note.endswith(f"TPOT {tpot_ms:.2f} ms at concurrency 1.")


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
@pytest.mark.parametrize(
    "name", ["input_len", "output_len", "concurrency", "max_ttft_ms", "max_tpot_ms", "target_qps"]
)
def test_constraints_must_be_positive(name, value):
    with pytest.raises(ValueError, match=name):
        TuningConstraints(**{name: value})


def test_unmeasured_prefill_latency_is_the_slope_at_the_largest_steps():
    assert PerformanceModel(PROFILE).prefill_token_ms == pytest.approx(PREFILL_TOKEN_MS, rel=0.2)


@pytest.mark.parametrize("saved", [PROFILE, Measurements(profile=PROFILE)])
def test_either_kind_of_profile_loads_but_only_for_its_own_model(tmp_path, saved):
    saved.save(tmp_path / "profile.json")
    for name in ("llama", "qwen"):
        (tmp_path / name).mkdir()
    loaded = load_measurements(tmp_path / "profile.json", str(tmp_path / "llama"), "0.5+0.3/0.2")
    assert (loaded.device, loaded.profile.timings) == ("H100", PROFILE.timings)
    assert loaded.profile.acceptance_rates == pytest.approx([0.4, 0.1])
    with pytest.raises(ValueError, match="'llama', not 'qwen'"):
        load_measurements(tmp_path / "profile.json", str(tmp_path / "qwen"))


def test_a_profile_of_another_model_with_the_same_name_is_rejected(tmp_path):
    config = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    identity = {"model": tmp_path.name, "model.hidden_size": "64", "model.num_hidden_layers": "3"}
    Measurements(profile=PROFILE.model_copy(update={"identity": identity})).save(tmp_path / "p")
    with pytest.raises(ValueError, match="num_hidden_layers '3', not '8'"):
        load_measurements(tmp_path / "p", str(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "sweep"}, "kind: Input should be 'tune'"),
        ({"input_len": "n/a"}, "input_len: Input should be a valid integer"),
        ({"input_len": 10**400}, "input_len: Input should be less than"),
        ({"format_version": "1"}, "format version '1', and this release reads 1"),
    ],
)
def test_an_invalid_profile_is_rejected_with_its_cause(tmp_path, change, message):
    content = Measurements(profile=PROFILE).model_dump(mode="json") | change
    (path := tmp_path / "profile.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        load_measurements(path, "llama")


@pytest.mark.parametrize(
    ("flags", "base", "value_bytes"),
    [
        ({"hardware": "CPU 64GB"}, {}, 4),
        ({"hardware": "CPU 64GB"}, {"dtype": "bfloat16"}, 2),
        ({"hardware": "CPU 64GB", "server": "vllm"}, {}, 2),
        ({"hardware": "H100"}, {}, 2),
    ],
)
def test_memory_is_counted_in_the_dtype_that_the_server_will_use(
    tmp_path, flags, base, value_bytes
):
    config = {"model_type": "llama", "num_key_value_heads": 8, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))  # 32 layers, with heads of 128
    context = build_context(
        str(tmp_path), base, TuningConstraints(**flags), Measurements(profile=PROFILE)
    )
    assert context.model_size.kv_token_bytes == 65_536 * value_bytes
