"""How close a result must be."""

import ml_dtypes
import numpy as np

_RELATIVE = {2: 1e-5, 4: 1e-5, 8: 1e-13}


@np.errstate(all="ignore")
def assert_close(actual, expected, largest_term=0.0):
    """Relative error 1e-5 in float32 and 1e-13 in float64; one last place in half types.

    Where a result may cancel, the error is relative to `largest_term`. A result below the
    smallest normal number may be 0. NaN, +Inf and -Inf must each be just where expected.
    """
    expected, info = np.asarray(expected, np.float64), ml_dtypes.finfo(actual.dtype)
    assert actual.shape == expected.shape
    got, rounded = actual.astype(np.float64), expected.astype(actual.dtype).astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(np.where(np.isfinite(got), 0, got), np.where(finite, 0, rounded))

    size = np.abs(expected)
    allowed = _RELATIVE[actual.itemsize] * np.fmax(size, largest_term)
    if actual.itemsize == 2:
        allowed = np.fmax(allowed, 2.0 ** (np.floor(np.log2(size)) - info.nmant))
    allowed = np.where(
        size < float(info.smallest_normal), allowed + float(info.smallest_normal), allowed
    )
    wrong = np.argwhere(finite & (np.abs(got - expected) > allowed))
    if len(wrong):
        at = tuple(wrong[0])
        raise AssertionError(
            f"{len(wrong)} of {got.size} wrong; at {list(at)} got {got[at]!r}, expected "
            f"{expected[at]!r} within {allowed[at]:.3g}"
        )
