"""Prints, as JSON, the meshes and data shards of the TPUs named by the arguments."""

import json
import sys

import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxhooks as jh
from jaxhooks.data.rows import local_rows
from jaxhooks.devices.assignment import divisors
from jaxhooks.devices.chips import peak_flops
from jaxhooks.devices.topology import Topology


def describe_mesh(mesh):
    rows = 2 * mesh.size
    hosts = sorted({device.process_index for device in mesh.devices.flat})
    held = {host: set() for host in hosts}
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    for device, (index,) in sharding.devices_indices_map((rows,)).items():
        held[device.process_index].update(range(rows)[index])
    return {
        "places": [
            [[getattr(d, "slice_index", 0), *d.coords, d.core_on_chip] for d in replica]
            for replica in mesh.devices
        ],
        "shards": [jh.data_shard(mesh, process=host) for host in hosts],
        "rows": [local_rows(mesh, rows, process=host).tolist() for host in hosts],
        "rows_by_jax": [sorted(held[host]) for host in hosts],
    }


def describe(name):
    kind, _, slices = name.partition("*")
    devices = Topology.parse(kind).devices(int(slices or 1))
    meshes = {}
    for cores in divisors(len(devices)):
        mesh = jh.make_mesh(model=cores, devices=devices)
        assert np.array_equal(jh.device_assignment(cores, devices=devices).devices, mesh.devices)
        meshes[cores] = describe_mesh(mesh)
    return {"peak": peak_flops(devices[0]), "meshes": meshes}


if __name__ == "__main__":
    print(json.dumps({name: describe(name) for name in sys.argv[1:]}))
