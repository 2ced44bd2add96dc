"""Derives a stock server's config from measured step latencies and acceptance rates."""
