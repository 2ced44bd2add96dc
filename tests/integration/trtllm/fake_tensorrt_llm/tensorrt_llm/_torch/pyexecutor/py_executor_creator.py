"""Builds the executor twice: once to measure memory, and once to serve."""

import gc
import weakref

from tensorrt_llm._torch.pyexecutor.model_engine import PyTorchModelEngine
from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor
from tensorrt_llm._torch.pyexecutor.resource_manager import KVCacheManager, KVCacheManagerV2
from tests.integration.trtllm.simulation.toy_model import ToyConfig


def create_py_executor(llm_args, dist):
    if model_defaults := ToyConfig.load(llm_args.model).model_defaults:
        llm_args = type(llm_args)(**llm_args.model_dump() | model_defaults)
    engine = PyTorchModelEngine(llm_args, dist)
    max_num_sequences = llm_args.max_batch_size * dist.pp_size
    is_v2 = llm_args.kv_cache_config.use_kv_cache_manager_v2

    def build_executor():
        manager_class = KVCacheManagerV2 if is_v2 else KVCacheManager
        return PyExecutor(
            manager_class(engine.max_draft_len, max_num_sequences),
            None,
            model_engine=engine,
            sampler=None,
            dist=dist,
            max_num_sequences=max_num_sequences,
        )

    estimator, waves = build_executor(), [None, [(1, [1] * 16, 1, None, None)]]
    estimator.is_warmup = True
    estimator.event_loop(lambda is_idle: waves.pop() if is_idle else [], lambda responses: None)
    estimator.is_warmup = False
    estimator.shutdown()
    estimator = weakref.ref(estimator)
    gc.collect()
    assert estimator() is None, "the first executor still holds its KV cache"
    return build_executor()
