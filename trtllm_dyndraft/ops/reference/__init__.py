"""Each op in plain torch or NumPy, written like its formula: the oracle for other back ends."""
