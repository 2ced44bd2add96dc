"""The prior and the learning rates of the acceptance model that `ops.candidates` describes."""

from __future__ import annotations

import torch
from torch import Tensor

from trtllm_dyndraft.core.shapes import MAX_DRAFT_TOPK
from trtllm_dyndraft.ops.candidates import (
    GLOBAL_BIAS_OFFSET,
    MATCH_BINS_OFFSET,
    NUM_CONFIDENCE_BINS,
    NUM_DEPTH_BINS,
    NUM_LENGTH_BINS,
    REQUEST_BIAS_OFFSET,
    REQUEST_BIAS_SCALE_OFFSET,
    Calibration,
)

# A Hessian entry is a sum of p * (1 - p), so it is about a fifth of the number of samples.
_BIN_HESSIAN_RANGE = (1.0, 1000.0)  # initial and maximum
_REQUEST_HESSIAN_RANGE = (1.5, 12.0)
_FROZEN_HESSIAN_RANGE = (1e30, 1e30)  # a learning rate of 0
_MAX_GLOBAL_HESSIAN = 25.0  # of `global_bias` and `request_bias_scale`
_RANK_PRIOR_LOGITS = (0.0, 1.5, 0.0, -1.5)  # RANK_UNKNOWN, RANK_FIRST, RANK_LOWER, RANK_ABSENT


class Calibrator:
    """Owns the `Calibration` that the draft-tree ops read and update."""

    def __init__(self, num_slots: int, device: torch.device) -> None:
        vectors = torch.zeros(5, REQUEST_BIAS_OFFSET + 2 * num_slots, device=device)
        self.state = Calibration(vectors[0], vectors[1], vectors[2], accumulators=vectors[3:])
        self.per_request = True  # if False at `reset`, every `request_bias` stays 0
        self.reset_weights()

    def reset_weights(self) -> None:
        """Restore the prior: draft probabilities are calibrated; n-gram odds are length / 3."""
        weights, hessian = self.state.weights, self.state.hessian_diag
        max_hessian = self.state.max_hessian_diag
        confidence = (torch.arange(NUM_CONFIDENCE_BINS) + 0.5) / NUM_CONFIDENCE_BINS
        match_lengths = 2 ** (torch.arange(NUM_LENGTH_BINS) / 2)
        match_logits = (match_lengths / 3).log() + torch.tensor(_RANK_PRIOR_LOGITS)[:, None]
        weights.zero_()
        weights[:MATCH_BINS_OFFSET] = confidence.logit().repeat(MAX_DRAFT_TOPK * NUM_DEPTH_BINS)
        weights[MATCH_BINS_OFFSET:GLOBAL_BIAS_OFFSET] = match_logits.flatten()
        weights[REQUEST_BIAS_SCALE_OFFSET:REQUEST_BIAS_OFFSET] = 0.5
        hessian[:REQUEST_BIAS_OFFSET], max_hessian[:REQUEST_BIAS_OFFSET] = _BIN_HESSIAN_RANGE
        max_hessian[GLOBAL_BIAS_OFFSET:REQUEST_BIAS_OFFSET] = _MAX_GLOBAL_HESSIAN
        self._initial_request_hessian, max_hessian[REQUEST_BIAS_OFFSET:] = (
            _REQUEST_HESSIAN_RANGE if self.per_request else _FROZEN_HESSIAN_RANGE
        )
        hessian[REQUEST_BIAS_OFFSET:] = self._initial_request_hessian

    def add_requests(self, slots: Tensor) -> None:
        """Reset the `request_bias` of `slots`."""
        self.state.weights[REQUEST_BIAS_OFFSET:].view(-1, 2).index_fill_(0, slots, 0)
        self.state.hessian_diag[REQUEST_BIAS_OFFSET:].view(-1, 2).index_fill_(
            0, slots, self._initial_request_hessian
        )
