"""Triton implementations of the ops, under the module and function names of their references."""
