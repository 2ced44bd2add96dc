"""A language model whose state is a rolling hash of its context, and its step latency."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

VOCAB_SIZE = 128
"""One token for each ASCII character."""


@dataclass
class ToyConfig:
    """The `toy.json` of a model directory."""

    base_ms: float = 8.0
    token_ms: float = 0.12
    draft_pass_ms: float = 0.25
    eager_ms: float = 15.0
    """The extra latency of a step without a CUDA graph."""
    num_experts: int = 0
    experts_per_token: int = 8
    expert_ms: float = 0.0
    """The latency of reading one activated expert."""
    noise: float = 0.01
    acceptance: float = 0.6
    """The probability that a draft token is correct, given that those before it are."""
    stale_acceptance: float = 0.05
    """The same, for a request that has run a step at draft length 0."""
    target_probs: list[float] | None = None
    draft_probs: list[float] | None = None
    """Context-free distributions over the first tokens, which replace the hash when sampling."""
    num_mtp_heads: int = 1
    model_defaults: dict = field(default_factory=dict)

    @classmethod
    def load(cls, directory):
        return cls(**json.loads(Path(directory, "toy.json").read_text()))

    def save(self, directory):
        """Write a model directory without weights, which also serves as a drafter's."""
        config = {
            "architectures": ["ToyForCausalLM"],
            "model_type": "llama",
            "dtype": "float32",
            "vocab_size": VOCAB_SIZE,
            "hidden_size": 8,
            "num_hidden_layers": 8,
            "num_attention_heads": 2,
            "max_position_embeddings": 2048,
            "num_nextn_predict_layers": self.num_mtp_heads,
            "eos_token_id": 0,
            "dflash_config": {"target_layer_ids": [1], "mask_token_id": 1},
        }
        vocab = {chr(token): token for token in range(VOCAB_SIZE)}
        tokenizer = {
            "added_tokens": [],
            "decoder": {"type": "Fuse"},
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }
        tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": chr(0)}
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, content in {
            "toy": asdict(self),
            "config": config,
            "tokenizer": tokenizer,
            "tokenizer_config": tokenizer_config,
        }.items():
            Path(directory, f"{name}.json").write_text(json.dumps(content))

    def compute_step_ms(self, num_tokens, num_draft_passes):
        """Return the noise-free latency of a step that has a CUDA graph."""
        step_ms = self.base_ms + self.token_ms * num_tokens + self.draft_pass_ms * num_draft_passes
        if self.num_experts:
            inactive_share = (1 - self.experts_per_token / self.num_experts) ** num_tokens
            step_ms += self.expert_ms * self.num_experts * (1 - inactive_share)
        return step_ms


def advance_state(state, token):
    """Return the state after `token`. It has 24 bits, so float32 holds it exactly."""
    mixed = ((state << 8 | token) + 1) * 0x9E3779B97F4A7C15 % 2**64
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 % 2**64 >> 40


def predict_token(state):
    return state % VOCAB_SIZE


def draft_token(state, acceptance):
    """Return `predict_token(state)` for a share `acceptance` of states, and else another token."""
    return predict_token(state + (state / 2**24 >= acceptance))


def generate_greedy(prompt, max_tokens):
    """Return the tokens that the model generates after the text `prompt`."""
    state, tokens = 0, []
    for token in prompt.encode():
        state = advance_state(state, token)
    for _ in range(max_tokens):
        tokens.append(predict_token(state))
        state = advance_state(state, tokens[-1])
    return tokens
