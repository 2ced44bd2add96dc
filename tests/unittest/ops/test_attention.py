"""The CPU and Triton back ends of paged attention, against the reference in float64."""

import itertools
import tracemalloc

import pytest
import torch
from torch.nn import functional

from trtllm_dyndraft.ops.cpu import attention as cpu_attention
from trtllm_dyndraft.ops.cpu import attention_blocks
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.ops.reference import attention as reference

PAGE_SIZE = 16
on_each_backend = pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)

# name: ([(num_past, query_len), ...], num_prior_draft_keys, is_tree)
CASES = {
    "decode": ([(40, 1), (0, 1), (130, 1), (7, 0)], 0, False),
    "prefill": ([(0, 50), (33, 21)], 0, False),
    "ragged_trees": ([(9, 8), (70, 1), (0, 1), (16, 6), (5, 8)], 0, True),
    "wide_tree": ([(150, 64)], 0, True),
    "mixed_contexts": ([(1000, 3), (5, 2), (0, 0), (400, 1)], 0, True),
    "multi_tile_tree": ([(3, 2), (900, 35)], 0, True),
    "chunked_prefill": ([(700, 70)], 0, False),
    "many_small_trees": ([(5 * i, 1 + i % 3) for i in range(14)], 0, True),
    "many_trees_one_large": ([(30, 20), *((9 * i, 2) for i in range(13))], 0, True),
    "later_draft_step": ([(20, 4), (63, 4)], 36, True),
}


def build_ancestor_mask(query_len, num_prior_draft_keys, is_tree):
    """Return the [query_len, suffix] mask of a random tree, or of a chain."""
    mask = torch.eye(num_prior_draft_keys + query_len, dtype=torch.bool)
    for node in range(1, len(mask)):
        mask[node] |= mask[torch.randint(node, ()).item() if is_tree else node - 1]
    return mask[num_prior_draft_keys:]


def pack_bits(mask, num_words):
    bits = functional.pad(mask.long(), (0, 32 * num_words - mask.shape[1]))
    return (bits.view(len(mask), num_words, 32) << torch.arange(32)).sum(-1).to(torch.int32)


class AttentionProblem:
    """Random queries and a random cache. `shape` is (num_heads, num_kv_heads, head_dim)."""

    def __init__(
        self, requests, num_prior_draft_keys, is_tree, shape=(6, 2, 24), dtype=torch.float32
    ):
        torch.manual_seed(0)
        num_heads, num_kv_heads, head_dim = shape
        self.num_prior_draft_keys, self.has_masks = num_prior_draft_keys, is_tree
        self.num_past, self.query_len = torch.tensor(requests).T.contiguous()
        max_kv_len = int((self.num_past + self.query_len).max()) + num_prior_draft_keys
        num_pages = (max_kv_len // PAGE_SIZE + 1) * len(requests)
        self.page_table = torch.randperm(num_pages).view(len(requests), -1).int()
        self.cache = torch.randn(num_pages, PAGE_SIZE, 2, num_kv_heads, head_dim).to(dtype)
        self.queries = torch.randn(int(self.query_len.sum()), num_heads, head_dim).to(dtype)
        self.masks = [build_ancestor_mask(n, num_prior_draft_keys, is_tree) for _, n in requests]

    def build_metadata(self, device):
        masks = None
        if self.has_masks:
            num_words = max(2, -(-max(mask.shape[1] for mask in self.masks) // 32))
            masks = torch.cat([pack_bits(mask, num_words) for mask in self.masks]).to(device)
        slots = torch.arange(len(self.query_len)).flip(0)
        query_start = self.query_len.cumsum(0) - self.query_len
        tensors = (x.to(device) for x in (slots, query_start, self.query_len, self.num_past))
        group = QueryGroup(*tensors, int(self.query_len.max()), masks, self.num_prior_draft_keys)
        unused = torch.zeros(len(self.queries), dtype=torch.int64, device=device)
        return AttentionMetadata(self.page_table.to(device), unused, unused, unused, (group,))

    def run_attention(self, module, metadata, sliding_window=None):
        inputs = (x.to(metadata.slots.device) for x in (self.queries, self.cache))
        return module.paged_attention(*inputs, metadata, sliding_window).cpu()

    def compute_expected(self, sliding_window=None):
        metadata = self.build_metadata("cpu")
        return reference.paged_attention(
            self.queries.double(), self.cache, metadata, sliding_window
        )

    def assert_matches_reference(self, module, metadata, sliding_window=None):
        actual = self.run_attention(module, metadata, sliding_window)
        assert_close(actual, self.compute_expected(sliding_window))


def assert_close(actual, expected, equal_nan=False):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 4e-3
    torch.testing.assert_close(
        actual.double(), expected, atol=tolerance, rtol=tolerance, equal_nan=equal_nan
    )


def measure_allocation_bytes(problem, sliding_window):
    """Return the largest allocation by a torch operator, plus NumPy's peak."""
    metadata = problem.build_metadata("cpu")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        problem.run_attention(cpu_attention, metadata, sliding_window)
        numpy_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return max(event.cpu_memory_usage for event in profile.function_events) + numpy_bytes


def pytest_generate_tests(metafunc):
    """float32 has one kernel config, so only a GPU runs every case with every shape and dtype."""
    if "shape" in metafunc.fixturenames:
        shapes, dtypes = [(6, 2, 24), (8, 2, 128)], [torch.float16, torch.float32]
        if torch.cuda.is_available():
            combinations = list(itertools.product(CASES, shapes, dtypes))
        else:
            combinations = [(case, shapes[1], torch.float16) for case in CASES]
            combinations += zip(CASES, itertools.repeat(shapes[0]), itertools.cycle(dtypes))
        metafunc.parametrize(("case", "shape", "dtype"), combinations, ids=str)


@pytest.mark.parametrize("sliding_window", [None, 2, 9])
def test_reference_matches_torch_sdpa_on_a_tree(sliding_window):
    problem = AttentionProblem([(20, 12)], 0, True)
    is_visible = functional.pad(problem.masks[0], (20, 0), value=True)
    if sliding_window is not None:
        positions = torch.cat([torch.arange(20), is_visible.sum(1) - 1])
        is_visible &= positions > positions[20:, None] - sliding_window
    k, v = problem.cache[problem.page_table[0]].flatten(0, 1)[:32].permute(1, 2, 0, 3)
    q = problem.queries.transpose(0, 1)
    out = functional.scaled_dot_product_attention(q, k, v, is_visible, enable_gqa=True)
    assert_close(out.transpose(0, 1).flatten(1), problem.compute_expected(sliding_window))


@on_each_backend
def test_attention_matches_reference(backend, case, shape, dtype):
    module, problem = (
        backend.import_module("attention"),
        AttentionProblem(*CASES[case], shape, dtype),
    )
    problem.assert_matches_reference(module, problem.build_metadata(backend.device))


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("requests", "sliding_window"),
    [([(0, 7), (300, 7), (9, 0), (61, 7)], None), ([(0, 16), (130, 16)], 20), ([(5, 70)], None)],
)
def test_non_causal_attention_matches_torch_sdpa(backend, requests, sliding_window):
    problem = AttentionProblem(requests, 0, False, (4, 1, 16), torch.float16)
    metadata, expected = problem.build_metadata(backend.device), []
    metadata.groups[0].is_causal = False
    queries = problem.queries.double().split(problem.query_len.tolist())
    for (num_past, _), q, pages in zip(requests, queries, problem.page_table.flip(0), strict=True):
        positions = torch.arange(num_past + len(q))
        k, v = problem.cache[pages].flatten(0, 1)[positions].double().permute(1, 2, 0, 3)
        is_visible = positions[num_past:, None] - positions < (sliding_window or torch.inf)
        out = functional.scaled_dot_product_attention(q.transpose(0, 1), k, v, is_visible)
        expected.append(out.transpose(0, 1).flatten(1))
    actual = problem.run_attention(backend.import_module("attention"), metadata, sliding_window)
    assert_close(actual, torch.cat(expected))


@on_each_backend
def test_layers_with_different_windows_share_metadata(backend):
    problem = AttentionProblem([(600, 3), (5, 2)], 0, True, (2, 1, 16), torch.float16)
    module, metadata = backend.import_module("attention"), problem.build_metadata(backend.device)
    for sliding_window in (None, 300, None, 300, 2**40):
        problem.queries = torch.randn_like(problem.queries)
        problem.assert_matches_reference(module, metadata, sliding_window)


@on_each_backend
@pytest.mark.parametrize(
    ("case", "sliding_window"),
    [
        ("decode", 1),
        ("decode", 41),
        ("prefill", 17),
        ("ragged_trees", 2),
        ("wide_tree", 1),
        ("wide_tree", 3),
        ("wide_tree", 64),
        ("mixed_contexts", 390),
        ("multi_tile_tree", 300),
        ("chunked_prefill", 5),
        ("chunked_prefill", 130),
        ("later_draft_step", 2),
        ("later_draft_step", 30),
    ],
)
def test_sliding_window_matches_reference(backend, case, sliding_window):
    problem = AttentionProblem(*CASES[case], (3, 1, 16), torch.float16)
    module, metadata = backend.import_module("attention"), problem.build_metadata(backend.device)
    problem.assert_matches_reference(module, metadata, sliding_window)


@on_each_backend
@pytest.mark.parametrize("sliding_window", [3, 70])
@pytest.mark.parametrize(
    ("query_len", "num_prior_draft_keys", "has_masks"), [(90, 0, True), (1, 80, False)]
)
def test_sliding_window_on_a_chain_longer_than_64(
    backend, query_len, num_prior_draft_keys, has_masks, sliding_window
):
    requests = [(9, query_len)]
    problem = AttentionProblem(requests, num_prior_draft_keys, False, (1, 1, 16), torch.float16)
    problem.has_masks = has_masks
    module, metadata = backend.import_module("attention"), problem.build_metadata(backend.device)
    problem.assert_matches_reference(module, metadata, sliding_window)


@on_each_backend
@pytest.mark.parametrize(("query_len", "is_tree"), [(5, True), (70, False)])
def test_pages_before_the_sliding_window_are_not_read(backend, query_len, is_tree):
    problem = AttentionProblem([(2000, query_len)], 0, is_tree, (1, 1, 16), torch.float16)
    module, metadata = backend.import_module("attention"), problem.build_metadata(backend.device)
    expected, num_expired_pages = problem.compute_expected(100), 1792 // PAGE_SIZE
    # The kernel would propagate the NaN values, and the CPU back end would raise on the index.
    problem.cache[problem.page_table[0, :num_expired_pages].long()] = torch.nan
    if module is cpu_attention:
        metadata.page_table[0, :num_expired_pages] = len(problem.cache)
    assert_close(problem.run_attention(module, metadata, 100), expected)


@on_each_backend
@pytest.mark.parametrize(("num_past", "query_len", "is_tree"), [(300, 9, True), (0, 70, False)])
@pytest.mark.parametrize(("kv_index", "invalid"), [(0, torch.nan), (1, torch.nan), (1, torch.inf)])
def test_non_finite_kv_affects_only_its_descendants(
    backend, num_past, query_len, is_tree, kv_index, invalid
):
    device, node = backend.device, 2
    problem = AttentionProblem([(num_past, query_len)], 0, is_tree, (2, 1, 16), torch.float16)
    metadata, expected = problem.build_metadata(device), problem.compute_expected()
    kv = problem.cache[problem.page_table[0]].flatten(0, 1)[num_past + node].clone()
    kv[kv_index, 0, 11] = invalid
    problem.cache, zero = problem.cache.to(device), metadata.slots[:1]
    identity_rotation = torch.tensor([[1.0] * 8 + [0.0] * 8], device=device)
    backend.import_module("kv_cache").rope_and_cache(
        kv.view(1, -1).to(device),
        identity_rotation,
        problem.cache,
        AttentionMetadata(metadata.page_table, zero, zero, zero + num_past + node),
    )
    expected[problem.masks[0][:, node]] = torch.nan
    actual = problem.run_attention(backend.import_module("attention"), metadata)
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("sliding_window", [None, 50])
def test_cpu_tiles_a_long_prompt_without_a_memo(monkeypatch, sliding_window):
    monkeypatch.setattr(attention_blocks, "MAX_TILE_QUERIES", 48)
    monkeypatch.setattr(cpu_attention, "MAX_MEMO_BYTES", 1000)
    problem = AttentionProblem([(0, 150), (37, 97), (3, 8)], 0, False)
    metadata = problem.build_metadata("cpu")
    problem.assert_matches_reference(cpu_attention, metadata, sliding_window)
    assert not metadata.memo


@pytest.mark.parametrize("sliding_window", [None, 200])
def test_cpu_memory_is_linear_in_the_prompt_length(sliding_window):
    short_bytes, long_bytes = (
        measure_allocation_bytes(AttentionProblem([(0, n)], 0, False, (4, 2, 16)), sliding_window)
        for n in (300, 3000)
    )
    assert long_bytes <= 10 * short_bytes


def test_workspace_estimate_covers_the_largest_batched_block():
    problem = AttentionProblem([(8000, attention_blocks.MAX_BATCHED_QUERIES)], 0, True, (4, 2, 16))
    estimate = cpu_attention.estimate_workspace_bytes(0, 8064, 0, 2, 32, 4)
    assert estimate / 8 < measure_allocation_bytes(problem, 7900) < estimate
