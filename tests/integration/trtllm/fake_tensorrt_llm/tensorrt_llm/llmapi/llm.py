"""The LLM API. Its workers are separate processes, which get their arguments by pickle."""

import asyncio
import itertools
import os
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Listener

from tensorrt_llm.executor.worker import worker_main
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs
from tests.integration.trtllm.simulation.ranks import RankPool


@dataclass(kw_only=True)
class DisaggregatedParams:
    request_type: str
    first_gen_tokens: list[int]
    draft_tokens: list[int]
    ctx_request_id: int


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    temperature: float | None = None
    top_p: float | None = None
    ignore_eos: bool = False
    add_special_tokens: bool = True
    detokenize: bool = True
    seed: int | None = None
    guided_decoding: GuidedDecodingParams | None = None


@dataclass
class CompletionOutput:
    token_ids: list[int] = field(default_factory=list)

    @property
    def text(self):
        return "".join(map(chr, self.token_ids))


class RequestOutput:
    def __init__(self, request_id, receive):
        self.request_id, self._receive = request_id, receive
        self.outputs, self.finished = [CompletionOutput()], False
        self.avg_decoded_tokens_per_iter = None
        self.cached_tokens = 0

    def __iter__(self):
        while not self.finished:
            self._receive()
            yield self

    def result(self, timeout=None):
        for _ in self:
            pass
        return self

    async def aresult(self):
        await asyncio.sleep(0)
        while not self.finished:
            self._receive()
            await asyncio.sleep(0)
        return self


class Tokenizer:
    chat_template = None

    def __len__(self):
        raise NotImplementedError  # As upstream's does, so it has no truth value.

    def encode(self, text):
        return list(text.encode())

    def decode(self, token_ids):
        return CompletionOutput(token_ids).text


class LLM:
    def __init__(self, model, **kwargs):
        os.environ.update(kwargs.get("env_overrides") or {})
        self.args = TorchLlmArgs(model=str(model), **kwargs)
        self.tokenizer = Tokenizer()
        self._results, self._ids = {}, itertools.count(1)
        num_ranks = self.args.tensor_parallel_size * self.args.pipeline_parallel_size
        self._pool = RankPool(num_ranks)
        with Listener() as listener:
            for _ in range(num_ranks):
                self._pool.submit(worker_main, listener.address, self.args)
            self._connection = listener.accept()
        if error := self._connection.recv():
            raise RuntimeError("Executor worker returned error") from error

    def generate(self, inputs, sampling_params=None, use_tqdm=True):
        is_list = isinstance(sampling_params, list)
        all_params = sampling_params if is_list else [sampling_params] * len(inputs)
        return [result.result() for result in list(map(self.generate_async, inputs, all_params))]

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        streaming=False,
        scheduling_params=None,
        disaggregated_params=None,
        cache_salt=None,
    ):
        if not isinstance(sampling_params, SamplingParams | None):
            raise TypeError(f"sampling_params must be SamplingParams, not {type(sampling_params)}")
        request_id = next(self._ids)
        self._results[request_id] = RequestOutput(request_id, self._receive_responses)
        tokens = self.tokenizer.encode(inputs) if isinstance(inputs, str) else inputs
        max_tokens = (sampling_params or SamplingParams()).max_tokens
        rank = scheduling_params.attention_dp_rank if scheduling_params else None
        self._connection.send((request_id, tokens, max_tokens, rank, disaggregated_params))
        return self._results[request_id]

    def _receive_responses(self):
        for request_id, tokens, is_finished, num_steps in self._connection.recv():
            result = self._results[request_id]
            result.outputs[0].token_ids, result.finished = tokens, is_finished
            result.avg_decoded_tokens_per_iter = len(tokens) / num_steps

    def shutdown(self):
        with suppress(OSError):
            self._connection.send(None)
        self._pool.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.shutdown()
