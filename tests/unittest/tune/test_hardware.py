"""Hardware descriptions and model memory estimates."""

import json

import pytest

from trtllm_dyndraft.tune.hardware import Hardware, detect_hardware, parse_hardware
from trtllm_dyndraft.tune.model_size import read_model_size

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


@pytest.mark.parametrize(
    ("text", "count", "gigabytes"),
    [
        ("8xH100", 8, 80),
        ("NVIDIA H100 80GB HBM3", None, 80),
        ("2 x nvidia h100 NVL", 2, 94),
        ("4XA100-SXM4-40GB", 4, 40),
        ("L40S", None, 48),
        ("2xCPU 64 gb", 2, 64),
        ("A100", None, None),
        ("GH100X", None, None),
        ("AMD EPYC CPU, 2 threads", None, None),
    ],
)
def test_memory_is_known_only_from_a_stated_size_or_a_gpu_of_one_size(text, count, gigabytes):
    hardware = parse_hardware(text)
    assert (hardware.count, hardware.bytes_per_device) == (count, gigabytes and gigabytes * 10**9)
    assert hardware.is_cpu == ("CPU" in text)


def test_without_gpus_the_numa_nodes_share_the_free_memory(tmp_path, mocker):
    mocker.patch("torch.cuda.device_count", return_value=0)
    mocker.patch("trtllm_dyndraft.engine.kv_memory.get_free_host_bytes", return_value=100)
    for name in ("node0", "node1", "power"):
        (tmp_path / name).mkdir()
    assert detect_hardware(tmp_path) == Hardware("CPU", 2, 50)


def test_a_config_that_asks_for_the_cpu_is_not_sized_for_the_hosts_gpus(mocker):
    mocker.patch("torch.cuda.device_count", return_value=2)
    assert detect_hardware(device="cpu").is_cpu


def test_the_smallest_detected_gpu_sets_the_memory(mocker):
    cards = [mocker.Mock(total_memory=size) for size in (9, 7)]
    mocker.patch("torch.cuda.device_count", return_value=2)
    mocker.patch("torch.cuda.get_device_properties", side_effect=cards)
    assert detect_hardware() == Hardware(cards[1].name, 2, 7)


COMPRESSED_INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"num_bits": 4}}},
}


@pytest.mark.parametrize(
    ("config", "args", "weight_bytes", "kv_bytes"),
    [
        ({}, {}, 2, 2),
        ({}, {"dtype": "float32"}, 4, 4),
        (
            {"quantization_config": {"quant_method": "fp8"}},
            {"kv_cache_config": {"dtype": "fp8"}},
            1,
            1,
        ),
        ({}, {"quantization": "fp8"}, 1, 2),
        ({"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, {}, 1, 1),
        ({"quantization_config": COMPRESSED_INT4}, {}, 0.5, 2),
        ({"quantization_config": COMPRESSED_INT4}, {"engine": "embedded"}, 2, 2),
    ],
)
def test_llama_8b_has_its_published_size(tmp_path, config, args, weight_bytes, kv_bytes):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | config))
    size = read_model_size(str(tmp_path), args)
    vocabulary_bytes = 1_050_673_152 * max(weight_bytes, 2)  # the embedding and the LM head
    assert size.weight_bytes == (8_030_261_248 - 1_050_673_152) * weight_bytes + vocabulary_bytes
    assert size.kv_token_bytes == 65_536 * kv_bytes


def test_an_unknown_quantization_gives_no_size(tmp_path, caplog):
    config = LLAMA_8B | {"quantization_config": {"quant_method": "mystery"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_model_size(str(tmp_path), {}) is None
    assert "mystery" in caplog.text
