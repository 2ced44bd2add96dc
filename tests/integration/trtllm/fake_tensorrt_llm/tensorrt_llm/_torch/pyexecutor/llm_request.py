"""A request, and a batch of them."""

from dataclasses import dataclass, field
from enum import Enum, auto


class LlmRequestState(Enum):
    CONTEXT_INIT = auto()
    GENERATION_IN_PROGRESS = auto()
    GENERATION_TO_COMPLETE = auto()
    GENERATION_COMPLETE = auto()


class LlmRequest:
    def __init__(self, request_id, prompt, max_tokens, is_dummy=False):
        self.py_request_id, self.is_dummy = request_id, is_dummy
        self.orig_prompt_len, self.max_new_tokens = len(prompt), max_tokens
        self.state, self.tokens = LlmRequestState.CONTEXT_INIT, list(prompt)
        self.context_current_position = self.context_chunk_size = 0
        self.py_seq_slot, self.py_draft_tokens, self.draft_tokens = None, [], []
        self.py_num_accepted_draft_tokens = self.py_rewind_len = self.py_decoding_iter = 0
        self.py_needs_onehot_draft_probs = False
        self.transferred_draft_tokens = None
        """The context server's draft tokens. They arrive between the fetch and the scheduler."""
        self.device_inputs = None
        """The next step's position and input tokens. With overlap, the host is a step behind."""

    @property
    def is_generation_in_progress_state(self):
        return self.state.name in ("GENERATION_IN_PROGRESS", "GENERATION_TO_COMPLETE")

    @property
    def num_remaining_tokens(self):
        return self.orig_prompt_len + self.max_new_tokens - len(self.tokens)

    def get_tokens(self, beam):
        return self.tokens

    def get_num_tokens(self, beam):
        return len(self.tokens)


@dataclass
class ScheduledRequests:
    context_requests: list = field(default_factory=list)
    generation_requests: list = field(default_factory=list)

    @property
    def batch_size(self):
        return len(self.context_requests) + len(self.generation_requests)

    def all_requests(self):
        return self.context_requests + self.generation_requests
