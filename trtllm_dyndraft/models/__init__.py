"""The target decoder, the EAGLE-3 and MTP heads, and their checkpoints."""
