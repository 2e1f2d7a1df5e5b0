"""Runs a function in a process whose gs://bucket is an emulator on loopback."""

import importlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

_LOOPBACK_ONLY = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_with_bucket(function, home):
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
    env = {name: value for name, value in os.environ.items() if not name.startswith("GOOGLE_")}
    env |= dict.fromkeys(["HOME", "CLOUDSDK_CONFIG"], str(home))
    root = Path(__file__).parents[1]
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


if __name__ == "__main__":
    from gcp_storage_emulator import server

    server._decode_raw_data = _keeping_a_last_return(server._decode_raw_data)
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    address = f"127.0.0.1:{port}"
    os.environ.update(
        STORAGE_EMULATOR_HOST=f"http://{address}",
        TENSORSTORE_GCS_HTTP_URL=f"http://{address}",
        TENSORSTORE_GCS_BACKEND="gcs",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="dummy",
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=address,
        GCE_METADATA_ROOT=address,
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="1",
    )
    with server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        print(json.dumps(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()))
