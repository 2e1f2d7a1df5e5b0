import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxhooks.checkpointing.checksums import (
    _checksum,
    finish_checksums,
    queue_checksums,
    start_checksums,
)

pytestmark = pytest.mark.gpu


def checksums(*arrays):
    """The host, which sums small arrays, must agree with the devices."""
    placed = list(map(jax.device_put, arrays))
    sums = finish_checksums(queue_checksums(placed))
    assert finish_checksums(start_checksums(placed)) == sums
    return sums


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint4", "int16", "float16", "float4_e2m1fn"])
def test_narrow_values_and_scalars_are_summed_alike_everywhere(dtype):
    values = np.arange(-6, 6).reshape(3, 4).astype(jnp.dtype(dtype))
    assert len(set(checksums(values, values[0, 1], values[:0]))) == 3


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "complex64", "float64"]
)
def test_every_flipped_bit_changes_the_checksum(dtype):
    size = 3 * jnp.dtype(dtype).itemsize
    # All ones are NaNs with a payload, and all zeros turn into denormals and negative zeros.
    flips = np.packbits(np.eye(8 * size + 1, 8 * size, dtype=bool), axis=1)
    variants = [row.view(jnp.dtype(dtype)) for row in [*flips, *~flips]]
    with jax.enable_x64(dtype == "float64"):
        assert len(set(checksums(*variants))) == len(variants)


def test_moving_values_changes_the_checksum():
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert len(set(checksums(x, x.T, x[::-1], x[:, ::-1], np.roll(x, 1)))) == 5


def test_the_checksum_is_the_same_with_x64_on():
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    with jax.enable_x64(True):
        wide = checksums(x)
    assert checksums(x) == wide


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [(), ("a", "b"), (None, ("b", "a"))])
def test_any_sharding_gives_the_same_checksum_without_gathering(mesh_of, axis_type, spec):
    mesh = jax.sharding.Mesh(mesh_of(8).devices.reshape(4, 2), ("a", "b"), (axis_type,) * 2)
    whole = np.arange(80 * 80, dtype=np.float32).reshape(80, 80)
    split = jax.device_put(whole, NamedSharding(mesh, PartitionSpec(*spec)))
    assert checksums(split) == checksums(whole)
    moved = re.findall(r"\[([\d,]*)\]\S* all-", _checksum.lower(split).compile().as_text())
    assert all(np.prod([int(n) for n in shape.split(",") if n]) <= 8 for shape in moved)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_a_checksum_makes_no_copy_of_its_array(dtype):
    program = _checksum.lower(jax.ShapeDtypeStruct((4096, 4096), dtype)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 4096 / 16


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_complex_number_counts_as_its_two_parts(dtype):
    whole = (np.arange(6) - 2j * np.arange(6) ** 2).reshape(2, 3).astype(dtype)
    with jax.enable_x64(dtype == "complex128"):
        assert checksums(whole) == checksums(np.stack([whole.real, whole.imag], axis=-1))


def test_a_thousand_sharded_leaves_do_not_deadlock_cpu_devices(mesh_of):
    leaf = jax.device_put(np.ones(64, np.float32), NamedSharding(mesh_of(8), PartitionSpec("data")))
    assert len(set(checksums(*[leaf] * 1000))) == 1
