"""A zonal bucket empties a lease whenever a renewal begins. Here the test empties it."""

import time
from unittest import mock

import pytest
from etils import epath

import jaxhooks as jh
from jaxhooks import background
from jaxhooks.workdir import claims, files
from tests import probe
from tests.storage.servers import run_with_bucket


def train_with_an_emptied_lease():
    workdir = epath.Path("gs://bucket/job")
    lease, seen = workdir / "trainer.lock", {}
    renew, renewals = claims.Lease.renew, []

    def fail_renewal(ctx):
        files.write(lease, b"")
        seen["is live"] = claims.trainer_is_live(workdir)
        seen["is ours"] = ctx.owns_workdir

    def start_another(ctx):
        def renew_meanwhile(_):
            renew(renewals[0])

        while not renewals:
            time.sleep(0.01)
        with (
            mock.patch.object(background, "time", wraps=time, sleep=renew_meanwhile),
            pytest.raises(RuntimeError, match="Another trainer is running"),
        ):
            claims.claim(workdir)
        seen["is mended"] = bool(files.read(lease))

    hooks = [
        jh.CallbackHook(fail_renewal, every_steps=2),
        jh.CallbackHook(start_another, every_steps=3),
        jh.CheckpointSaverHook(every_steps=4),
    ]
    with (
        mock.patch.object(claims, "RENEWAL_SECS", 0.2),
        mock.patch.object(claims.Lease, "renew", lambda self: renewals.append(self)),
    ):
        probe.train(steps=4, workdir=workdir, hooks=hooks, default_hooks=False)
    return seen | {"saved": jh.latest_checkpoint(workdir)}


@pytest.mark.slow
def test_an_empty_lease_neither_ends_its_job_nor_lets_another_in(tmp_path):
    seen = run_with_bucket(train_with_an_emptied_lease, tmp_path)
    assert seen == {"is live": True, "is ours": True, "is mended": True, "saved": 4}
