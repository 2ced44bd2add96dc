"""Benchmarks of speculation, through the LLM API or over HTTP."""
