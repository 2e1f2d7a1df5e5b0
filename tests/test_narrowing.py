"""Which values do not survive 32 bits."""

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from jaxhooks.narrowing import copy_narrowing, value_that_overflows


@given(arrays(st.sampled_from(["i8", "u8", "f8", "c16"]), array_shapes(min_dims=0, min_side=0)))
def test_a_value_overflows_exactly_if_narrowing_does_more_than_round_it(values):
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if values.dtype.kind in "iu":
        changed = narrow != values
    else:
        parts = (values.real, narrow.real), (values.imag, narrow.imag)
        changed = [np.isfinite(old) & np.isinf(new) for old, new in parts]
    assert (value_that_overflows(values) is not None) == np.any(changed)
    rows = np.empty((1, *values.shape), narrow.dtype)
    assert copy_narrowing(rows, 0, values) != np.any(changed)
    np.testing.assert_array_equal(rows[0], narrow)


@pytest.mark.parametrize(
    "fits",
    [2**31 - 1, -(2**31), np.uint64(2**32 - 1), 3.40282356e38, 1e-300, -np.inf, "text", None, True],
)
def test_the_limits_fit(fits):
    assert value_that_overflows(fits) is None


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**80, np.uint64(2**32), 3.40282357e38])
def test_what_is_past_them_does_not_unless_x64_is_on(value):
    assert value_that_overflows(value) == value
    with jax.enable_x64(True):
        assert value_that_overflows(value) is None


def test_a_wide_array_on_a_device_is_examined_too():
    with jax.enable_x64(True):
        array = jax.numpy.array([1, 2**40])
    assert value_that_overflows(array) == 2**40
