"""Data sets: draws samples from a file, a hub data set or a random seed."""
