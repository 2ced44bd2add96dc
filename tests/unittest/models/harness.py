"""Loads models on the CPU, and runs one request through them without an engine."""

import torch

from trtllm_dyndraft.models.dflash import load_dflash_head
from trtllm_dyndraft.models.loader import load_decoder, load_eagle3_head, load_mtp_head
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup

PAGE_SIZE, NUM_PAGES = 8, 16
TOKENS = torch.arange(1, 41) ** 2 % 127


def load_target(directory, **options):
    defaults = {"dtype": "float32", "dummy": False, "max_seq_len": None}
    return load_decoder(directory, device=torch.device("cpu"), **defaults | options)


def load_eagle3(directory, target, **options):
    return load_eagle3_head(directory, target, **{"dummy": False, "quantize": False} | options)


def load_mtp(directory, target, **options):
    return load_mtp_head(directory, target, **{"dummy": False, "quantize": False} | options)


def load_dflash(directory, target, **options):
    return load_dflash_head(directory, target, **{"dummy": False, "quantize": False} | options)


def allocate_cache(config, num_layers, dtype=torch.float32):
    shape = num_layers, NUM_PAGES, PAGE_SIZE, 2, config.num_kv_heads, config.head_dim
    return torch.zeros(shape, dtype=dtype)


def build_metadata(start, stop):
    """Return the metadata for a request's positions from `start` to `stop`."""
    positions, zero = torch.arange(start, stop), torch.tensor([0])
    group = QueryGroup(zero, zero, zero + len(positions), zero + start, len(positions))
    page_table = torch.arange(NUM_PAGES, dtype=torch.int32).flip(0)[None]
    return AttentionMetadata(
        page_table, torch.zeros_like(positions), positions, positions, (group,)
    )


def run_prefill(decoder, tokens=TOKENS, aux_layer_ids=()):
    cache = allocate_cache(decoder.config, decoder.config.num_layers, decoder.dtype)
    return decoder.forward(tokens, cache, build_metadata(0, len(tokens)), aux_layer_ids)


def compute_logits(decoder, tokens=TOKENS):
    return decoder.lm_head(run_prefill(decoder, tokens)[0])


def compute_draft_logits(head, target, tokens, root, num_steps):
    """Return the [steps, draft vocab] logits of a teacher-forced draft from position `root`."""
    hidden, aux_states = run_prefill(target, tokens[: root + 1], head.aux_layer_ids)
    states = head.combine_hidden_states(aux_states if head.aux_layer_ids else hidden)
    cache = allocate_cache(head.config, head.num_modules, target.dtype)
    if root:
        head.write_kv(states[:root], tokens[1 : root + 1], cache, build_metadata(0, root))
    states, step_logits = states[root:], []
    for depth, position in enumerate(range(root, root + num_steps)):
        token, original_states = tokens[position + 1, None], states.clone()
        metadata = build_metadata(position, position + 1)
        next_states, logits = head.forward(states, token, cache, metadata, depth)
        assert torch.equal(states, original_states), "a draft step must not modify its input"
        states = next_states
        step_logits.append(logits)
    return torch.cat(step_logits)


def run_block(head, target, tokens, anchor, draft_len):
    """Return the `LevelScorer` of one block at position `anchor`."""
    config, layer_config = head.backbone.config, head.backbone.layer_config
    cache = allocate_cache(layer_config, layer_config.num_layers, target.dtype)
    _, aux_states = run_prefill(target, tokens[:anchor], config.target_layer_ids)
    head.write_kv(aux_states, cache, build_metadata(0, anchor))
    metadata = build_metadata(anchor, anchor + config.first_draft_row + draft_len)
    return head.forward(tokens[anchor, None], draft_len, cache, metadata)


def compute_block_logits(head, target, tokens, anchor, draft_len):
    """Return the [draft_len, draft vocab] logits of a teacher-forced block at position `anchor`."""
    score_level = run_block(head, target, tokens, anchor, draft_len)
    parents = tokens[anchor : anchor + draft_len].view(-1, 1, 1)
    return torch.cat([score_level(depth, parent)[0] for depth, parent in enumerate(parents)])


def build_attention_mask(length, sliding_window):
    """Return an additive causal mask for a transformers layer."""
    distances = torch.arange(length)[:, None] - torch.arange(length)
    is_visible = (distances >= 0) & (distances < (sliding_window or length))
    return torch.where(is_visible, 0, -torch.inf)[None, None]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
