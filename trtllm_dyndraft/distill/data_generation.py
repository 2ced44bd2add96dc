"""Generates questions and answers with the embedded engine, and records the hidden states."""

import math
import random
import time
from collections.abc import Sequence

import torch

from trtllm_dyndraft.config.sampling import SamplingParams
from trtllm_dyndraft.distill.corpus import MIN_SAMPLE_LEN, TrainingSample
from trtllm_dyndraft.distill.prompt_prefixes import PROMPT_PREFIXES
from trtllm_dyndraft.distill.prompt_template import PromptTemplate
from trtllm_dyndraft.distill.target import record_decoder_states
from trtllm_dyndraft.llmapi.llm import LLM
from trtllm_dyndraft.llmapi.outputs import RequestOutput

MAX_QUESTION_LEN = 128
MAX_ANSWER_TEMPERATURE = 0.7
TOP_K = 40
MIN_CHUNK_SIZE = 8  # dialogues per chunk, under a deadline


class DataGenerator:
    """Generates dialogues of up to `llm.max_seq_len` tokens. `deadline` truncates running ones."""

    def __init__(
        self, llm: LLM, template: PromptTemplate, states_dtype: torch.dtype, deadline: float
    ) -> None:
        self.llm, self.deadline = llm, deadline
        self._template, self._states_dtype = template, states_dtype
        self._dialogues_per_s = 0.0
        llm.add_listener(self._abort_after_deadline)

    def generate_samples(self, prompts: list[str | None], seed: int) -> list[TrainingSample]:
        """Return a sample for each prompt that starts before the deadline, and at least one.

        Under a deadline, the prompts run in chunks that the measured throughput can finish. A
        whole batch on a slow device would reach the deadline after a few tokens of each dialogue.
        """
        samples: list[TrainingSample] = []
        rng, now = random.Random(seed), time.monotonic()
        while len(samples) < len(prompts) and (not samples or now < self.deadline):
            chunk = prompts[len(samples) :]
            if self.deadline < math.inf:
                chunk_size = int((self.deadline - now) * self._dialogues_per_s)
                chunk = chunk[: max(chunk_size, MIN_CHUNK_SIZE)]
            samples += [
                record_decoder_states(self.llm.target_model, token_ids, self._states_dtype)
                for token_ids in self.generate_dialogues(chunk, rng)
            ]
            start_time, now = now, time.monotonic()
            self._dialogues_per_s = len(chunk) / (now - start_time)
        return samples

    def generate_dialogues(self, prompts: list[str | None], rng: random.Random) -> list[list[int]]:
        """Answer each prompt. For None, first sample a question at temperature 1."""
        template = self._template
        starts = [rng.choice(PROMPT_PREFIXES) for prompt in prompts if not prompt]
        questions = self._extend_sequences(
            [template.encode_unfinished_prompt(text) for text in starts],
            [1.0] * len(starts),
            MAX_QUESTION_LEN,
            rng,
        )
        inputs = [
            template.encode_prompt(prompt) if prompt else questions.pop(0) + template.suffix
            for prompt in prompts
        ]
        temperatures = [rng.uniform(0, MAX_ANSWER_TEMPERATURE) for _ in inputs]
        return self._extend_sequences(inputs, temperatures, self.llm.max_seq_len, rng)

    def _extend_sequences(
        self,
        sequences: list[list[int]],
        temperatures: list[float],
        max_tokens: int,
        rng: random.Random,
    ) -> list[list[int]]:
        """Return each sequence with its completion, without the stop token."""
        stop_ids = self._template.stop_ids
        inputs = [sequence[: self.llm.max_seq_len - 1] for sequence in sequences]
        params = [
            SamplingParams(
                max_tokens=min(max_tokens, self.llm.max_seq_len - len(prompt)),
                temperature=temperature,
                top_k=TOP_K,
                seed=rng.getrandbits(63),
                stop_token_ids=stop_ids,
            )
            for prompt, temperature in zip(inputs, temperatures, strict=True)
        ]
        results = self.llm.generate(inputs, params, use_tqdm=False)
        return [
            prompt + [token for token in result.outputs[0].token_ids if token not in stop_ids]
            for prompt, result in zip(inputs, results, strict=True)
        ]

    def _abort_after_deadline(self, stats: object, results: Sequence[RequestOutput]) -> None:
        if time.monotonic() >= self.deadline:
            for result in results:
                if not result.finished and result.outputs[0].length >= MIN_SAMPLE_LEN:
                    result.abort()
