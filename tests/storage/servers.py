"""Runs a function in a process whose bucket, named "bucket", is a server on loopback.

flat: the Cloud Storage emulator. hierarchical, zonal: the same, with stand-ins. s3: SeaweedFS.
"""

import contextlib
import importlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.storage import gateway

_LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_with_bucket(function, home, kind="flat"):
    """What `function()` returns, through JSON. `home` is an empty folder."""
    command = [
        *_isolation(),
        sys.executable,
        "-m",
        __name__,
        function.__module__,
        function.__name__,
    ]
    # No credentials of the user's may be found, for Google's clients would go and refresh them.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GOOGLE_", "AWS_"))
    }
    env |= dict.fromkeys(["HOME", "CLOUDSDK_CONFIG"], str(home)) | {"BUCKET_KIND": kind}
    root = Path(__file__).parents[2]
    job = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout.splitlines()[-1])


def _isolation():
    try:
        subprocess.run([*_LOOPBACK_ONLY, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return _LOOPBACK_ONLY


def _keeping_a_last_return(decode):
    """gcsfs ends an upload with a bare newline, and the emulator would take a CR before it too."""
    end = re.compile(rb"\r(?=\n--\w+--\Z)")
    return lambda raw, handler: decode(raw and end.sub(b"\r\r", raw), handler)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as finder:
        return finder.getsockname()[1]


@contextlib.contextmanager
def _cloud_storage():
    from gcp_storage_emulator import server

    server._decode_raw_data = _keeping_a_last_return(server._decode_raw_data)
    address = gateway.start(port := _free_port())
    os.environ.update(
        STORAGE_EMULATOR_HOST=f"http://{address}",
        TENSORSTORE_GCS_HTTP_URL=f"http://{address}",
        TENSORSTORE_GCS_BACKEND="gcs",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="dummy",
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=address,
        GCE_METADATA_ROOT=address,
        GCSFS_NO_TELEMETRY="1",
    )
    with server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        gateway.stand_in_for_folders()
        yield


@contextlib.contextmanager
def _seaweed():
    import s3fs

    parts = ["master", "volume", "filer", "s3"]
    ports = {f"{part}.port{kind}": _free_port() for part in parts for kind in ("", ".grpc")}
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{gateway.start(ports['s3.port'])}",
        AWS_ACCESS_KEY_ID="key",
        AWS_SECRET_ACCESS_KEY="secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", f"-dir={Path.home()}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    command += ["-master.raftHashicorp", *(f"-{name}={port}" for name, port in ports.items())]
    with open(Path.home() / "weed.log", "w") as log:
        weed = subprocess.Popen(command, stdout=log, stderr=log, cwd=Path.home())
    try:
        while weed.poll() is None and socket.socket().connect_ex(("127.0.0.1", ports["s3.port"])):
            time.sleep(0.1)
        s3fs.S3FileSystem().mkdir("bucket")
        yield
    finally:
        weed.kill()
        weed.wait()


if __name__ == "__main__":
    with _seaweed() if os.environ["BUCKET_KIND"] == "s3" else _cloud_storage():
        print(json.dumps(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()))
