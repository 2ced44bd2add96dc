"""Helpers that start an engine, script its draft lengths and budgets, and read the results."""

from itertools import cycle

from trtllm_dyndraft import LLM, AutoDraftConfig, SamplingParams
from trtllm_dyndraft.core.policy import Choice


class ScriptedPolicy:
    """Cycles through `steps`: draft lengths, or (draft length, tokens per request) budgets."""

    def __init__(self, steps):
        self._steps, self.outcomes = cycle(steps), []

    def choose(self, load):
        step = next(self._steps)
        if isinstance(step, int):
            return Choice(step)
        return Choice(step[0], int(step[1] * max(load.num_decoding, 1)))

    def observe(self, outcome):
        self.outcomes.append(outcome)


def force_draft_lens(llm, steps, **auto_options):
    policy = ScriptedPolicy(steps)
    llm.set_draft_policy(policy, AutoDraftConfig(**auto_options))
    llm.get_stats()
    return policy


def get_output_tokens(results):
    return [result.outputs[0].token_ids for result in results]


def sum_draft_counts(stats):
    """Return the numbers of verified and of accepted draft tokens."""
    spec = [entry["specDecodingStats"] for entry in stats]
    return sum(s["numDraftTokens"] for s in spec), sum(s["numAcceptedTokens"] for s in spec)


def start_llm(target, spec=None, **options):
    """Start an embedded engine without a tokenizer, by default on the CPU."""
    defaults = {"engine": "embedded", "device": "cpu", "skip_tokenizer_init": True}
    return LLM(target, speculative_config=spec, **defaults | options)


def generate_greedy(llm, prompts, max_tokens, **settings):
    """Generate greedily. `max_tokens` is one count, or one for each prompt."""
    counts = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else max_tokens
    params = [SamplingParams(max_tokens=count, **settings) for count in counts]
    return llm.generate(prompts, params, use_tqdm=False)


def call_on_engine_thread(llm, function):
    """Call `function(engine)` on the engine's own thread."""
    return llm._executor.run_on_engine_thread(function)
