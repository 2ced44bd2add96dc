"""Sampling state for each request, and the sampler that drafts and verifies tokens."""
