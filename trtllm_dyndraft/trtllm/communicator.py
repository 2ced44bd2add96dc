"""`core.broadcast.Communicator` on TensorRT-LLM's `Distributed`."""

from __future__ import annotations

from typing import Any

_PIPELINE_TAG = 27001
"""An MPI tag outside TensorRT-LLM's `PPCommTag`."""


class TrtllmCommunicator:
    def __init__(self, dist: Any, *, attention_dp: bool) -> None:
        self.rank: int = dist.rank
        self._dist, self._attention_dp = dist, attention_dp

    def broadcast[T](self, value: T) -> T:
        """Forward `value` from stage to stage: a collective would drain the pipeline."""
        dist = self._dist
        if dist.pp_rank > 0:
            value = dist.recv_object(dist.prev_pp_rank, _PIPELINE_TAG)
        elif dist.tp_size > 1:
            value = dist.tp_broadcast(value, root=0)
        if dist.pp_rank < dist.pp_size - 1:
            dist.send_object(value, dist.next_pp_rank, _PIPELINE_TAG)
        return value

    def gather[T](self, value: T) -> list[T]:
        has_own_requests = self._attention_dp and self._dist.pp_rank == 0
        return self._dist.tp_allgather(value) if has_own_requests else [value]
