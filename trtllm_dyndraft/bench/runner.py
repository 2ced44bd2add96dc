"""Sends requests to a loaded `LLM` and collects the metrics of the run.

The caller's thread wakes only when a request is due or finished, so it rarely takes the GIL from
the engine thread.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import dropwhile
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from trtllm_dyndraft.bench.acceptance import get_request_rates
from trtllm_dyndraft.bench.arrivals import send_requests
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.data.samples import (
    Sample,
    encode_prompt,
    encode_samples,
    generate_cache_salts,
)
from trtllm_dyndraft.bench.metrics import (
    BenchmarkMetrics,
    IterationStats,
    aggregate_iteration_stats,
)
from trtllm_dyndraft.config.response_format import ResponseFormat
from trtllm_dyndraft.config.sampling import SamplingParams

if TYPE_CHECKING:
    from trtllm_dyndraft.llmapi.llm import LLM

logger = logging.getLogger(__name__)

MAX_STEPS_PER_RUN = 1_000_000


class TokenizedRequest(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    sample: Sample


class SamplingOptions(BaseModel):
    """The sampling parameters of every request. Each field is a flag of every benchmark."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0, description="Default: greedy.")
    top_p: float | None = Field(None, gt=0, le=1, description="Nucleus sampling.")
    top_k: int | None = Field(None, gt=0, description="Sample among this many tokens.")

    def model_post_init(self, context: Any, /) -> None:
        if not self.temperature and (self.top_p or self.top_k):
            logger.warning("--top-p and --top-k do not apply without --temperature")

    def to_params(self) -> dict[str, Any]:
        """Return request fields. Temperature 0 is explicit, since servers may sample by default."""
        return {"temperature": 0, **self.model_dump(exclude_none=True)}


@dataclass
class RequestResult:
    """The outcome of one request. Times are `time.perf_counter` seconds."""

    prompt: Sequence[int]
    start_time: float
    end_time: float
    token_ids: Sequence[int] = ()
    tokens_per_step: float | None = None
    num_cached_tokens: int = 0
    error: str | None = None


@dataclass
class RunResult:
    metrics: BenchmarkMetrics
    results: list[RequestResult]
    steps: list[IterationStats]

    def raise_for_errors(self) -> Self:
        """Raise ValueError if a request failed, since the run is then not comparable."""
        for result in self.results:
            if result.error:
                raise ValueError(f"a request failed: {result.error}")
        return self


def load_llm(model: str, args: Mapping[str, Any]) -> LLM:
    """Load an `LLM` that retains the iteration stats of a whole run."""
    from trtllm_dyndraft.llmapi.llm import LLM, choose_engine

    engine = choose_engine(args.get("engine", "auto"), args)
    overrides: dict[str, Any] = {"engine": engine, "iter_stats_max_iterations": MAX_STEPS_PER_RUN}
    return LLM(model, **{**args, **overrides})


def get_hf_tokenizer(llm: LLM) -> Any:
    """Return the transformers tokenizer. TensorRT-LLM's wrapper hides its chat template."""
    return getattr(llm.tokenizer, "tokenizer", llm.tokenizer)


def draw_samples(llm: LLM, dataset: Dataset, count: int) -> list[Sample]:
    """Draw samples and tokenize them, so that tokenization is outside the timed run."""
    tokenizer = get_hf_tokenizer(llm)
    return encode_samples(dataset.draw_samples(count, tokenizer, llm.vocab_size), tokenizer)


def build_request(
    sample: Sample, sampling: SamplingOptions, seed: int, rates: list[float] | None = None
) -> TokenizedRequest:
    """Build the request for a tokenized sample. `rates` are its synthetic acceptance rates."""
    response_format = ResponseFormat.model_validate(sample.response_format or {})
    params = SamplingParams(
        max_tokens=sample.output_len,
        ignore_eos=sample.ignore_eos,
        detokenize=False,
        seed=seed,
        synthetic_acceptance_rates=rates,
        guided_decoding=response_format.to_guided_decoding(),
        **sampling.to_params(),
    )
    return TokenizedRequest(encode_prompt(sample.prompt, None), params, sample)


def build_requests(
    samples: Sequence[Sample], sampling: SamplingOptions, seed: int, acceptance: str | None
) -> list[TokenizedRequest]:
    """Build one request per sample, with consecutive seeds from `seed`."""
    return [
        build_request(sample, sampling, seed + index, get_request_rates(acceptance, index))
        for index, sample in enumerate(samples)
    ]


def count_turns(requests: Sequence[TokenizedRequest]) -> int:
    return sum(request.sample.num_turns for request in requests)


def run_requests(
    llm: LLM,
    requests: Sequence[TokenizedRequest],
    concurrency: int | None = None,
    arrivals: Sequence[float] | None = None,
    on_result: Callable[[RequestResult], object] = lambda result: None,
) -> RunResult:
    """Run `requests`, at most `concurrency` at a time. The first batch is submitted together.

    A conversation counts against `concurrency` until its last turn ends.
    """
    salts = generate_cache_salts(request.prompt for request in requests)

    async def send_conversation(index: int) -> list[RequestResult]:
        (prompt, params, sample), results = requests[index], []
        while True:
            results.append(result := await _send_request(llm, prompt, params, salts[index]))
            on_result(result)
            if result.error or not sample.later_turns:
                return results
            tokenizer = get_hf_tokenizer(llm)
            reply = tokenizer.decode(result.token_ids, skip_special_tokens=True)
            sample = sample.build_next_turn(reply)
            prompt = encode_prompt(sample.prompt, tokenizer)

    llm.get_stats()  # Discard the stats of earlier runs.
    pause_engine = llm.paused if llm.capabilities.can_pause else nullcontext
    arrivals = arrivals or [0.0] * len(requests)
    sending = send_requests(send_conversation, arrivals, concurrency, pause_engine)
    results = [result for conversation in asyncio.run(sending) for result in conversation]
    if failure := getattr(llm, "failure", None):  # TensorRT-LLM reports failures only per request.
        raise ValueError(f"the engine has failed: {failure!r}") from failure
    return summarize_run(llm, results, min(concurrency or len(requests), len(requests)))


async def _send_request(
    llm: LLM, prompt: list[int], params: SamplingParams, cache_salt: str
) -> RequestResult:
    start_time = time.perf_counter()
    try:
        output = llm.generate_async(prompt, params, cache_salt=cache_salt)
        try:
            await output.aresult()
        except asyncio.CancelledError:
            output.abort()
            raise
    except (ValueError, RuntimeError) as error:  # TensorRT-LLM's RequestError is the latter.
        return RequestResult(prompt, start_time, time.perf_counter(), error=str(error))
    return RequestResult(
        prompt,
        start_time,
        time.perf_counter(),
        output.outputs[0].token_ids,
        output.avg_decoded_tokens_per_iter,
        output.cached_tokens,
    )


def summarize_run(llm: LLM, results: list[RequestResult], concurrency: int) -> RunResult:
    """Aggregate `results` and the engine's iteration stats since `run_requests` started."""
    # With the overlap scheduler, the stats may begin with the last step of the previous run.
    steps: list[IterationStats] = list(
        dropwhile(lambda step: not step["numPrefillTokens"], llm.get_stats())
    )
    completed = [result for result in results if not result.error]
    totals = {
        "completed": len(completed),
        "failed": len(results) - len(completed),
        "total_input_tokens": sum(len(result.prompt) for result in completed),
        "total_cached_tokens": sum(result.num_cached_tokens for result in completed),
        "total_output_tokens": sum(len(result.token_ids) for result in completed),
        "duration_s": max(r.end_time for r in results) - min(r.start_time for r in results),
        "request_s": sum((result.end_time - result.start_time for result in completed), 0.0),
        "request_steps": sum(
            round(len(r.token_ids) / r.tokens_per_step) - 1 for r in completed if r.tokens_per_step
        ),
    }
    metrics = aggregate_iteration_stats(steps, concurrency).model_copy(update=totals)
    return RunResult(metrics, results, steps)
