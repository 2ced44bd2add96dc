"""A fake LLM for the server: every output repeats its prompt cyclically.

Run as a module, it serves with the ServerSettings given as JSON.
"""

import contextlib
import functools
import itertools
import json
import queue
import sys
import threading
import time
from types import SimpleNamespace

from trtllm_dyndraft.config.sampling import RequestError

# A prompt that starts with one of these tokens:
HOLD = 9001  # stops after its first step, until a RELEASE arrives
RELEASE = 9002
REJECT = 9003  # is rejected on arrival
FAIL = 9004  # ends in an error in its second step
CRASH = 9005  # kills the engine

MIN_WIDE_TOKEN = 10**6  # From this id on, the text of a token has 1,000 characters.
TOKENS_PER_STEP = 2


class ScriptedChoice:
    def __init__(self, index):
        self.index, self.finish_reason, self.stop_reason = index, None, None
        self.token_ids, self.prompt_logprobs, self._num_taken = [], [], 0
        self.avg_decoded_tokens_per_iter = float(TOKENS_PER_STEP + index)

    def take_diff(self):
        token_ids, self._num_taken = self.token_ids[self._num_taken :], len(self.token_ids)
        return (
            "".join(f" {token}" if token < MIN_WIDE_TOKEN else "x" * 1000 for token in token_ids),
            token_ids,
            [],
        )


class ScriptedOutput:
    def __init__(self, request_id, prompt, params):
        self.request_id, self.prompt, self.max_tokens = request_id, prompt, params.max_tokens
        self.outputs = [ScriptedChoice(index) for index in range(params.n)]
        self.prompt_token_ids, self.cached_tokens = prompt, 0
        self.finished, self.error, self.is_held = False, None, False
        self._script, self._may_hold = itertools.cycle(prompt), prompt[0] == HOLD

    def step(self):
        num_tokens = len(self.outputs[0].token_ids)
        if self.prompt[0] == FAIL and num_tokens:
            self.finished, self.error = True, "the logits hold NaN"
            return
        tokens = list(
            itertools.islice(self._script, min(TOKENS_PER_STEP, self.max_tokens - num_tokens))
        )
        self.finished = num_tokens + len(tokens) == self.max_tokens
        self.is_held, self._may_hold = self._may_hold, False
        for choice in self.outputs:
            choice.token_ids += tokens
            choice.finish_reason = "length" if self.finished else None


class ScriptedLLM:
    tokenizer = None
    max_seq_len = 2**24
    failure = None

    def __init__(self, max_batch_size=2, step_s=0.0):
        self.config = SimpleNamespace(max_batch_size=max_batch_size, iter_stats_max_iterations=100)
        self._step_s, self._ids, self._outputs = step_s, itertools.count(), []
        self._tasks, self._deferred = queue.SimpleQueue(), threading.local()
        self._is_compiled = threading.Event()

    def add_listener(self, listener):
        self._listener = listener
        threading.Thread(target=self._run_loop, daemon=True).start()

    @contextlib.contextmanager
    def paused(self):
        self._deferred.outputs = []
        yield
        self._tasks.put(functools.partial(self._start_requests, self._deferred.outputs))

    def generate_async(self, prompt, params, streaming, cache_salt):
        if params.guided_decoding:  # Compilation lasts until a RELEASE arrives.
            print("compiling", file=sys.stderr, flush=True)
            self._is_compiled.wait()
        if prompt[0] == RELEASE:
            self._is_compiled.set()
            self._is_compiled.clear()
        if prompt[0] == REJECT:
            raise RequestError("the script rejects this prompt", "prompt")
        output = ScriptedOutput(next(self._ids), prompt, params)
        output.abort = lambda: self._tasks.put(functools.partial(self._abort_request, output))
        self._deferred.outputs.append(output)
        return output

    def shutdown(self):
        print("engine shut down", file=sys.stderr)

    def _start_requests(self, outputs):
        self._outputs += outputs
        first_tokens = {output.prompt[0] for output in outputs}
        if CRASH in first_tokens:
            self.failure = RuntimeError("simulated device failure")
            sys.exit()
        if RELEASE in first_tokens:
            for output in self._outputs:
                output.is_held = False

    def _abort_request(self, output):
        if not output.finished:
            self._outputs.remove(output)
            output.finished = True
            self._listener(None, [output])

    def _run_loop(self):
        next_step_s = time.perf_counter()
        for iteration in itertools.count():
            while not (self._tasks.empty() and (batch := self._get_runnable_outputs())):
                self._tasks.get()()
            for output in batch:
                output.step()
            self._outputs = [output for output in self._outputs if not output.finished]
            self._listener(build_stats(iteration, len(batch), len(self._outputs)), batch)
            next_step_s = max(next_step_s + self._step_s, time.perf_counter())
            time.sleep(max(0, next_step_s - time.perf_counter()))

    def _get_runnable_outputs(self):
        return [output for output in self._outputs if not output.is_held]


def build_stats(iteration, batch_size, num_active):
    """Return an iteration's stats: each request drafts three tokens, and one is accepted."""
    return {
        "iter": iteration,
        "iterLatencyMS": 10.0,
        "batchSize": batch_size,
        "numEmittedTokens": TOKENS_PER_STEP * batch_size,
        "numActiveRequests": num_active,
        "numQueuedRequests": 0,
        "runtimeDraftLen": 3,
        "usedCudaGraph": True,
        "kvCacheStats": {"maxNumBlocks": 1000, "usedNumBlocks": num_active},
        "specDecodingStats": {
            "numDraftTokens": 3 * batch_size,
            "numAcceptedTokens": batch_size,
            "acceptanceLength": 2.0,
            "numDraftedByPosition": [batch_size] * 3,
            "numAcceptedByPosition": [batch_size, 0, 0],
        },
    }


if __name__ == "__main__":
    # Imported here, because the engine process imports this module too.
    from trtllm_dyndraft.serve.server import run_server
    from trtllm_dyndraft.serve.settings import ServerSettings

    options = json.loads(sys.argv[1])
    build_llm = functools.partial(ScriptedLLM, **options.pop("engine", {}))
    run_server(build_llm, ServerSettings("scripted", port=0, **options))
