"""vLLM's GPU worker, adapted to random weights and synthetic acceptance."""

import itertools

import torch
from vllm.v1.worker.gpu_worker import Worker


class PeerWorker(Worker):
    def load_model(self, *args, **kwargs):
        """Keep the drafter's reduced LM head, which vLLM detects only in a real checkpoint."""
        from vllm.model_executor.models import llama_eagle3

        llama_eagle3.Eagle3LlamaForCausalLM.has_own_lm_head = True
        super().load_model(*args, **kwargs)

    @torch.inference_mode()
    def set_rates(self, rates):
        table = self.model_runner.rejection_sampler.synthetic_conditional_rates
        conditional = [rate / previous for previous, rate in itertools.pairwise([1, *rates])]
        table.copy_(table.new_tensor(conditional))
