"""Lends s3fs's credentials to TensorStore, which cannot sign in through AWS SSO or `aws login`.

TensorStore gets a profile whose `credential_process` is this module. So the credentials pass
through a pipe, are fetched again when they expire, and are in no file, specification or log.
"""

import atexit
import functools
import json
import os
import shlex
import sys
import tempfile
from datetime import UTC, datetime, timedelta

_PROFILE = "jaxhooks"
_GOOD_FOR = timedelta(minutes=10)  # botocore renews credentials that have less than this left


@functools.cache
def lent_profile() -> dict[str, str]:
    """Writes a temporary AWS profile, and returns TensorStore's `aws_credentials` for it."""
    command = shlex.join([sys.executable, "-P", __file__])
    descriptor, path = tempfile.mkstemp(prefix="jaxhooks-aws-")  # which only this user can change
    atexit.register(os.remove, path)
    with open(descriptor, "w") as file:
        file.write(f"[profile {_PROFILE}]\ncredential_process = {command}\n")
    return {"type": "profile", "profile": _PROFILE, "config_file": path}


def _print_credentials() -> None:
    import botocore.session

    found = botocore.session.get_session().get_credentials().get_frozen_credentials()
    fields = {
        "Version": 1,
        "AccessKeyId": found.access_key,
        "SecretAccessKey": found.secret_key,
        "SessionToken": found.token or "",
        "Expiration": (datetime.now(UTC) + _GOOD_FOR).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    print(json.dumps(fields))


if __name__ == "__main__":
    _print_credentials()
