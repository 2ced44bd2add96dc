"""A rank's position in the tensor and pipeline groups."""

from tests.integration.trtllm.simulation.ranks import WORLD, Collectives


class Distributed(Collectives):
    def __init__(self, llm_args):
        self.mapping, self.rank = self, WORLD.rank
        self.tp_size, self.pp_size = llm_args.tensor_parallel_size, llm_args.pipeline_parallel_size
        self.pp_rank, self.tp_rank = divmod(self.rank, self.tp_size)
        self.tp_group = [self.pp_rank * self.tp_size + index for index in range(self.tp_size)]
        self.pp_group = list(range(self.tp_rank, WORLD.size, self.tp_size))
        self.prev_pp_rank = self.pp_group[self.pp_rank - 1]
        self.next_pp_rank = self.pp_group[(self.pp_rank + 1) % self.pp_size]
