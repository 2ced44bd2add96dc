def assert_relative_error(actual, expected, tolerance):
    """Compare in the Frobenius norm, with `expected` in float64 on the CPU."""
    assert (actual.cpu().double() - expected).norm() / expected.norm() < tolerance
