"""Tuned CPU implementations, for the ops whose reference would be slower."""
