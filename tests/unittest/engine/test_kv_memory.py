"""On a CPU, the KV budget reserves memory for the activations of the largest prefill step."""

import pytest

from tests.tiny_models import write_target
from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.engine import kv_memory
from trtllm_dyndraft.engine.builder import build_engine


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    target = write_target(tmp_path_factory.mktemp("target"), max_position_embeddings=32768)
    return EngineConfig(model=str(target), device="cpu", max_batch_size=8, max_seq_len=32768)


def test_workspace_is_reserved_before_the_kv_budget(config, monkeypatch):
    free_bytes = 400 << 20
    monkeypatch.setattr(kv_memory, "get_free_host_bytes", lambda: free_bytes)
    runner = build_engine(config).runner
    workspace_bytes = kv_memory.estimate_host_workspace_bytes(runner)
    assert (runner.num_pages + 1) * runner.bytes_per_page == pytest.approx(
        (free_bytes - workspace_bytes) / 2, abs=runner.bytes_per_page
    )


def test_start_up_fails_if_the_workspace_does_not_fit(config, monkeypatch):
    monkeypatch.setattr(kv_memory, "get_free_host_bytes", lambda: 30 << 20)
    with pytest.raises(ValueError, match=r"reserving \d+ MiB for activations.*max_num_tokens"):
        build_engine(config)


def test_a_cgroup_limit_bounds_the_free_host_memory(tmp_path):
    limit_file = tmp_path / "memory.max"
    limit_file.write_text("max\n")
    unlimited_bytes = kv_memory.get_free_host_bytes((str(limit_file), str(tmp_path / "absent")))
    limit_file.write_text(f"{unlimited_bytes // 4}\n")
    assert kv_memory.get_free_host_bytes((str(limit_file),)) < unlimited_bytes // 4
