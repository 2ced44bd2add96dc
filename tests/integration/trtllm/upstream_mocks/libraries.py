"""MPI on the simulated ranks, and FlashInfer's sampling kernels in PyTorch."""

import torch

from tests.integration.trtllm.simulation.ranks import WORLD, RankPool
from tests.integration.trtllm.upstream_mocks.stubs import Stub, create_stub, define_module


class Communicator(Stub):
    def Get_rank(self):
        return WORLD.rank

    def Get_size(self):
        return WORLD.size

    def allgather(self, value):
        return WORLD.allgather("MPI allgather", value)

    def bcast(self, value, root=0):
        return WORLD.allgather("MPI bcast", value)[root]

    def barrier(self):
        WORLD.allgather("MPI barrier", None)

    def Dup(self, *args, **kwargs):
        return self

    Barrier, Split_type = barrier, Dup


def compute_softmax(logits, temperature=None, **options):
    return (logits / (1 if temperature is None else temperature[:, None])).softmax(-1)


def sample_from_probs(probs, *filters, **options):
    """The tests set neither top_k nor top_p, so the mocks ignore both."""
    return torch.multinomial(probs.nan_to_num(1.0), 1)[:, 0].int()


def sample_from_logits(logits, *filters, **options):
    return sample_from_probs(logits.softmax(-1))


def chain_speculative_sampling(draft_probs, draft_token_ids, target_probs, **options):
    """Accept a draft token with probability min(1, p / q), and else sample from max(p - q, 0)."""
    batch_size, draft_len = draft_token_ids.shape
    index = draft_token_ids.long()[..., None]
    q, p = (probs.gather(-1, index)[..., 0] for probs in (draft_probs, target_probs))
    num_accepted = (torch.rand(q.shape) * q < p).int().cumprod(1).sum(1)
    residuals = (target_probs - torch.nn.functional.pad(draft_probs, (0, 0, 0, 1))).clamp(min=1e-30)
    rows = torch.arange(batch_size)
    tokens = torch.nn.functional.pad(draft_token_ids, (0, 1))
    tokens[rows, num_accepted] = sample_from_probs(residuals[rows, num_accepted])
    tokens[torch.arange(draft_len + 1) > num_accepted[:, None]] = -1
    return tokens, num_accepted.int(), num_accepted.int()


class NvmlError(Exception):
    pass


def raise_nvml_error():
    raise NvmlError("this machine has no GPU")


def install_mocks():
    define_module(
        "pynvml",
        c_nvmlSystemConfComputeSettings_v1_t=raise_nvml_error,
        NVMLError=NvmlError,
        NVMLError_NotSupported=type("NotSupported", (NvmlError,), {}),
    )
    torch.classes.trtllm = create_stub("trtllm", "torch.classes")
    torch.library.register_fake = lambda name, function=None, **options: lambda function: function
    define_module("mpi4py.MPI", COMM_WORLD=Communicator())
    define_module("mpi4py.util.pkl5", Intracomm=lambda communicator: communicator)
    define_module("mpi4py.futures", MPIPoolExecutor=RankPool)
    define_module(
        "flashinfer.sampling",
        softmax=compute_softmax,
        top_k_mask_logits=lambda logits, top_k: logits,
        top_p_renorm_probs=lambda probs, top_p: probs,
        sampling_from_probs=sample_from_probs,
        top_p_sampling_from_probs=sample_from_probs,
        top_k_top_p_sampling_from_probs=sample_from_probs,
        top_k_top_p_sampling_from_logits=sample_from_logits,
        chain_speculative_sampling=chain_speculative_sampling,
    )
