import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import jaxhooks as jh
from jaxhooks.data.rows import local_rows
from jaxhooks.devices.chips import peak_flops


@pytest.mark.devices(8)
@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ({}, {"data": 8}),
        ({"model": 2}, {"data": 4, "model": 2}),
        ({"model": -1}, {"data": 1, "model": 8}),
        ({"model": np.int64(2), "data": -1}, {"model": 2, "data": 4}),
        ({"data": 2, "stage": -1, "model": 2}, {"data": 2, "stage": 2, "model": 2}),
    ],
)
def test_a_mesh_has_the_named_axes_and_always_data(axes, shape):
    mesh = jh.make_mesh(**axes)
    assert list(mesh.shape.items()) == list(shape.items())
    assert set(mesh.devices.flat) == set(jax.devices())


@pytest.mark.devices(8)
def test_an_embedding_lookup_works_on_a_mesh_made_here():
    mesh = jh.make_mesh(model=2)
    table = jax.device_put(jnp.arange(32.0).reshape(8, 4), NamedSharding(mesh, P("model")))
    ids = jax.device_put(jnp.arange(4), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        assert jax.jit(lambda table, ids: table[ids])(table, ids)[3, 0] == 12


@pytest.mark.devices(8)
@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        ({"model": 3}, ValueError, "8 cpu devices. These do: data=2, model=4; data=4, model=2"),
        ({"model": 16}, ValueError, "These do: data=1, model=8;"),
        ({"data": 4}, ValueError, "These do: data=8. To use only some of the devices"),
        ({"data": -1, "model": -1}, ValueError, "Only one axis can be -1"),
        ({"model": 0}, ValueError, "axis 'model', unless it is -1, must be a whole number"),
        ({"model": 2.0}, ValueError, "Write 2"),
        ({"model": "2"}, TypeError, "but is '2'"),
        ({"devices": 4}, ValueError, "devices must be a list of devices"),
        ({"devices": []}, ValueError, "devices must be a list of devices"),
    ],
)
def test_a_mesh_that_cannot_be_made_is_explained(axes, error, message):
    with pytest.raises(error, match=message):
        jh.make_mesh(**axes)


def test_a_device_cannot_be_in_a_mesh_twice():
    with pytest.raises(ValueError, match="must be distinct"):
        jh.make_mesh(devices=jax.devices()[:1] * 2)


@pytest.mark.devices(8)
def test_an_assignment_is_computed_and_logged_once_and_is_the_meshs(caplog):
    devices = jax.devices()[1:7]
    with caplog.at_level(logging.INFO, "jaxhooks"):
        assignment = jh.device_assignment(cores_per_replica=3, devices=devices)
        assert jh.device_assignment(cores_per_replica=3, devices=devices[::-1]) is assignment
        mesh = jh.make_mesh(model=3, devices=devices)
    assert caplog.messages == ["Using 6 cpu devices, arranged as 2 x 3."]
    assert (assignment.num_replicas, assignment.cores_per_replica) == (2, 3)
    assert (mesh.devices == assignment.devices).all()
    with pytest.raises(ValueError, match="read-only"):
        assignment.devices[0, 0] = None


@pytest.mark.devices(8)
def test_a_replica_size_that_does_not_fit_lists_those_that_do():
    with pytest.raises(ValueError, match=r"is 3, which does not divide .* one of: 1, 2, 4, 8"):
        jh.device_assignment(cores_per_replica=3)


def test_a_lone_process_supplies_every_row(mesh):
    assert jh.data_shard(mesh) == jh.data_shard() == (0, 1)
    assert local_rows(mesh, 16).tolist() == list(range(16))
    assert jh.data_shard(Mesh(mesh.devices, ("model",))) == (0, 1)


@pytest.mark.devices(8)
def test_data_shards_refuse_what_cannot_be_shared():
    mesh = jh.make_mesh(model=2)
    with pytest.raises(ValueError, match="30 rows, which the mesh's 4 'data' devices cannot share"):
        local_rows(mesh, 30)
    with pytest.raises(ValueError, match="Process 1 has no device in the mesh"):
        jh.data_shard(mesh, process=1)
    with pytest.raises(TypeError, match=r"mesh must be a jax.sharding.Mesh"):
        jh.data_shard(8)


@pytest.mark.parametrize(
    ("kind", "peak"),
    [
        ("cpu", None),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A100 80GB PCIe", 312e12),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA GH200 480GB", 989e12),
        ("NVIDIA GB200", 2500e12),
        ("NVIDIA B300 SXM6 AC", 2250e12),
        ("NVIDIA B200 MIG 1g.23gb", None),
        ("NVIDIA A10", 125e12),
        ("NVIDIA L40", 181e12),
        ("NVIDIA GeForce RTX 4090", 165.2e12),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_peak_flops_are_known_only_for_whole_listed_chips(kind, peak):
    assert peak_flops(SimpleNamespace(device_kind=kind)) == peak
