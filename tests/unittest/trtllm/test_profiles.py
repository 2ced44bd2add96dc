from types import SimpleNamespace

import pytest

from tests.integration.trtllm.simulation.toy_model import ToyConfig
from trtllm_dyndraft.core.auto.identity import find_differences
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.trtllm import profiles


@pytest.mark.parametrize(
    ("changes", "expected_keys"),
    [
        ({"dtype": "float32"}, []),
        ({"dtype": "float16"}, ["model.dtype"]),
        ({"tensor_parallel_size": 4}, ["engine"]),
        ({"enable_attention_dp": True}, ["engine"]),
        ({"moe_expert_parallel_size": 2}, ["engine.moe_expert_parallel_size"]),
        ({"kv_cache_config": SimpleNamespace(dtype="fp8")}, ["engine.kv_cache_dtype"]),
        ({"cuda_graph_config": None}, ["engine.cuda_graphs"]),
    ],
)
def test_tensorrt_llm_compares_its_engine_settings(tmp_path, changes, expected_keys):
    ToyConfig().save(tmp_path / "tiny")
    llm_args = {
        "model": tmp_path / "tiny",
        "speculative_config": SimpleNamespace(decoding_type="MTP", speculative_model=None),
        "tensor_parallel_size": 2,
        "enable_attention_dp": False,
        "kv_cache_config": SimpleNamespace(dtype="auto"),
        "cuda_graph_config": {},
    }
    measured, expected = (
        profiles.build_profile_identity(SimpleNamespace(**args))
        for args in (llm_args, llm_args | changes)
    )
    assert find_differences(measured, expected) == expected_keys
    without_shapes = {"model": "tiny", "drafter": "MTP", "engine": expected["engine"]}
    assert not find_differences(without_shapes, expected)


@pytest.mark.parametrize(("device", "is_loaded"), [("H100", True), ("B200", False)])
def test_a_worker_ignores_a_profile_of_another_device(tmp_path, mocker, caplog, device, is_loaded):
    path = tmp_path / "profile.json"
    Profile(identity={"device": "H100"}).save(path)
    mocker.patch.object(profiles, "get_gpu_name", return_value=device)
    assert (profiles.load_profile(path) is not None) == is_loaded
    assert ("device 'H100', not 'B200'" in caplog.text) != is_loaded
