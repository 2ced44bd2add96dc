"""The drafters. Importing a drafter's module registers it for its config class."""

from trtllm_dyndraft.spec.drafters import block_parallel, draft_model, eagle, ngram

__all__ = ["block_parallel", "draft_model", "eagle", "ngram"]
