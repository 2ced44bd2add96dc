"""Trains an EAGLE-3 or MTP draft head on text that its target generates."""
