import pytest

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.serve.flags import apply_flags


def test_flags_override_the_file_and_set_overrides_both():
    from_file = {"max_batch_size": 1, "max_seq_len": 64, "kv_cache_config": {"max_tokens": 99}}
    flags = "--set max_batch_size=3 --max_batch_size 2 --max-seq-len=128"
    flags += " --free_gpu_memory_fraction 0.5 --skip_tokenizer_init --tp_size 1 --hf_revision 0123"
    assert apply_flags(from_file, flags.split()) == {
        "max_batch_size": 3,
        "max_seq_len": 128,
        "kv_cache_config": {"max_tokens": 99, "free_gpu_memory_fraction": 0.5},
        "skip_tokenizer_init": True,
        "tensor_parallel_size": 1,
        "revision": "0123",
    }


def test_a_boolean_flag_needs_no_value():
    fields = EngineConfig.model_fields
    boolean_flags = [key for key in fields if fields[key].annotation in (bool, bool | None)]
    boolean_flags += ["enable_attention_dp", "trust_remote_code"]
    assert apply_flags({}, [f"--{key}" for key in boolean_flags]) == dict.fromkeys(
        boolean_flags, True
    )


def test_set_takes_a_path_and_a_yaml_value():
    flags = ["--set", "speculative_config.draft_len_schedule={4: 3, 8: 1}"]
    expected = {"speculative_config": {"draft_len_schedule": {4: 3, 8: 1}}}
    assert apply_flags({"speculative_config": None}, flags) == expected


def test_flags_that_tune_the_upstream_front_end_get_one_warning(caplog):
    assert apply_flags({}, ["--no-telemetry", "--num_media_load_workers", "8"]) == {}
    assert caplog.messages == [
        "The embedded engine ignores --no_telemetry, --num_media_load_workers"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_batchsize 4", "--max_batchsize .*; did you mean '--max_batch_size'"),
        ("--prot 1", "did you mean '--port'"),
        ("--tool_parser qwen3", "--tool_parser is not supported by the embedded engine$"),
        ("--reasoning_parse x", "--reasoning_parse is not supported by the embedded engine$"),
        ("stray", "expected a flag, not 'stray'"),
        ("--set max_batch_size", "PATH=VALUE"),
        ("--max_batch_size --max_seq_len 9", "--max_batch_size needs a value"),
        ("--free_gpu_memory_fraction", "--free_gpu_memory_fraction needs a value"),
        ('--set x={"4":3,"4":1}', "the key '4' is repeated"),
        ("--set dtype={", "dtype is not valid YAML"),
        ("--dtype auto --set dtype.x=1", "dtype is not a mapping"),
    ],
)
def test_an_invalid_flag_is_reported(flags, message):
    with pytest.raises(ValueError, match=message):
        apply_flags({}, flags.split(), ["port"])
