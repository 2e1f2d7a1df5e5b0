import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays

from jaxhooks.debug import numeric_summary

RECORDING = Path(__file__).parents[1] / "reference" / "tensorflow_hooks.json"
CASES = json.loads(RECORDING.read_text())["numeric_summary"]["cases"]
COUNTS = ("count", "nan", "neg_inf", "negative", "zero", "positive", "pos_inf")
STATISTICS = ("min", "max", "mean", "variance")


def fields(summary, names):
    return [float(getattr(summary, name)) for name in names]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['dtype']}{case['shape']}")
def test_summaries_match_tensorflow(case):
    values = [float(value) if isinstance(value, str) else value for value in case["values"]]
    expected = [float(value) for value in case["summary"]]
    wide = case["dtype"].endswith("64")
    with jax.enable_x64(wide):
        summary = numeric_summary(np.array(values, case["dtype"]).reshape(case["shape"]))
    assert fields(summary, COUNTS) == expected[1:8]
    np.testing.assert_allclose(fields(summary, STATISTICS), expected[8:12], 1e-12 if wide else 1e-6)
    assert (summary.dtype, summary.shape) == (case["dtype"], tuple(case["shape"]))


@settings(max_examples=60)
@given(arrays(np.float32, 7, elements=st.floats(width=32, allow_subnormal=False)))
def test_summaries_of_any_float32_values_agree_with_float64(x):
    summary = numeric_summary(x)
    finite = x[np.isfinite(x)].astype(np.float64)
    assert sum(fields(summary, COUNTS[1:])) == summary.count == 7
    if finite.size:
        assert fields(summary, ("min", "max")) == [finite.min(), finite.max()]
        assert abs(float(summary.mean) - finite.mean()) <= 1e-6 * abs(finite).max() + 2e-38


def test_large_float32_values_do_not_overflow():
    summary = numeric_summary(np.full(1001, 3e38, np.float32))
    assert fields(summary, ("mean", "variance")) == [np.float32(3e38), 0]
    spread = numeric_summary(np.tile(np.float32([-1e19, 1e19]), 500))
    np.testing.assert_allclose(spread.variance, 1e38, 1e-5)


@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16, jnp.float8_e4m3fn, jnp.complex64])
def test_every_kind_of_number_has_a_summary(dtype):
    summary = numeric_summary(np.array([0, 1, 1, 1]).astype(dtype))
    assert (summary.zero, summary.positive, summary.mean, summary.dtype) == (1, 3, 0.75, dtype)


def test_a_summary_can_be_returned_from_jit_and_vmap():
    summaries = jax.jit(jax.vmap(numeric_summary))(np.float32([[1, 3], [np.nan, 5]]))
    assert (summaries.mean.tolist(), summaries.nan.tolist()) == ([2, 5], [0, 1])
    assert summaries.shape == (2,)


def test_a_summary_reads_as_one_line():
    text = str(numeric_summary(np.float32([np.nan, -2, 4, np.inf, np.inf])))
    assert text == "float32[5]: 1 NaN, 2 +inf, min -2, max 4, mean 1, std 3"
    assert str(numeric_summary(np.zeros((0, 3), np.float32))) == "float32[0,3]: empty"


def test_a_pytree_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"got a dict\. For a pytree, use jax\.tree\.map"):
        numeric_summary({"w": 1.0})
