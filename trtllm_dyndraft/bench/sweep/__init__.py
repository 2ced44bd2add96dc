"""Compares draft length policies on the same requests."""
