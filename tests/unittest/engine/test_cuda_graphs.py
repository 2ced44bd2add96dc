"""`call_eagerly` splits a graph. A fake `CUDAGraph` records calls instead of kernels."""

from functools import partial

import torch

from trtllm_dyndraft.engine.cuda_graphs import CUDAGraphPool


def test_a_replay_makes_the_eager_calls_between_the_captured_segments(monkeypatch):
    calls, capturing = [], []

    class RecordingGraph(list):
        def capture_begin(self, pool, capture_error_mode):
            assert not capturing
            capturing.append(self)

        def capture_end(self):
            assert capturing.pop() is self

        def replay(self):
            calls.append(list(self))

    def run_step(host_names):
        capturing[0].append("first kernel")
        for name in host_names:
            pool.call_eagerly(partial(calls.append, name))
            capturing[0].append(f"after {name}")
        return len(host_names)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordingGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    pool = CUDAGraphPool(torch.device("cuda"))
    replay_split, replay_whole = (
        pool.capture_graph(partial(run_step, names), is_warm=True) for names in ("ab", "")
    )
    calls.clear()
    assert (replay_split(), replay_whole()) == (2, 0)
    assert calls == [["first kernel"], "a", ["after a"], "b", ["after b"], ["first kernel"]]
