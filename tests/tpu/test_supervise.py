import signal

import pytest

from .workers import wait_for

pytestmark = pytest.mark.slow

T = "t --zone moon-1"
JOB = "--no-setup -- bash job.sh"
ONE = f"supervise {T} --type v5e-8 --spot"
TWO = f"{ONE} --slices 2"
RECREATED = [("create", "t"), ("delete", "t"), ("create", "t")]


def all_exit(cloud, status):
    return lambda: [host.exit(status) for host in cloud.all_hosts()]


def test_one_preempted_slice_brings_all_back_with_the_code_they_began_with(site, cloud):
    site.launch("create other --zone moon-1 --type v4-8")

    def preempt():
        cloud.hosts("t-0")[0].ready()
        (site.project / "job.sh").write_text("exit 9")
        cloud.preempt("t-1")

    def finish():
        cloud.hosts("t-0")[0].exit(0), cloud.hosts("t-1")[0].exit(0)

    output = site.launch(f"{TWO} --delete-when-done {JOB}", meanwhile=[preempt, finish])
    assert "[t-0/0] saved\nThe slice t-1 is PREEMPTED. Restart 1 of 10." in output
    assert cloud.changes == [("create", "other"), *RECREATED, ("delete", "t")]


def test_a_slice_that_vanishes_is_not_taken_for_the_error_that_its_peer_dies_of(site, cloud):
    def vanish():
        cloud.hosts("t-1")[0].set("down")
        cloud.hosts("t-0")[0].exit(1)

    def api_catches_up():
        cloud.next_states = ["SUSPENDING"] * 4 + ["SUSPENDED"]

    steps = [vanish, 600, api_catches_up, 10, all_exit(cloud, 0)]
    output = site.launch(f"{TWO} {JOB}", meanwhile=steps)
    assert output.count("Cannot reach t-1/0") == 1
    assert "t is SUSPENDING. Restart 1 of 10." in output
    assert cloud.changes == RECREATED


def test_an_error_just_before_word_of_a_preemption_is_retried(site, cloud):
    steps = [all_exit(cloud, 134), lambda: cloud.preempt("t"), all_exit(cloud, 0)]
    site.launch(f"{ONE} {JOB}", meanwhile=steps)
    assert cloud.changes == RECREATED


def test_the_users_own_error_is_not_retried_and_hung_peers_are_stopped(site, cloud):
    steps = [lambda: (cloud.hosts("t-0")[0].ready(), cloud.hosts("t-1")[0].exit(3))]
    output = site.launch(f"{TWO} --delete-when-done {JOB}", meanwhile=steps, status=3)
    assert "The job failed: t-1/0 exited with status 3." in output
    assert "until `jaxhooks-tpu delete t --zone=moon-1`" in output
    assert cloud.changes == [("create", "t")]
    assert [(host.starts, host.live_groups()) for host in cloud.all_hosts()] == [(1, [])] * 2
    assert "t-1/0 exited with status 3." in site.launch(f"status {T}", status=3)


def test_maintenance_restarts_the_job_on_the_same_machines(site, cloud):
    steps = [all_exit(cloud, 143), 60, all_exit(cloud, 0)]
    output = site.launch(f"{ONE} {JOB}", meanwhile=steps)
    assert "t/0 exited with status 143 (SIGTERM). Restart 1 of 10." in output
    assert cloud.changes == [("create", "t")] and cloud.hosts("t")[0].starts == 2


def test_a_save_at_shutdown_is_not_cut_short_by_a_second_sigterm(site, cloud):
    # As in jaxhooks, a second SIGTERM is fatal. This save lasts until the launcher's stop has come.
    job = (site.project / "job.sh").read_text()
    slow = "trap - TERM; touch ~/saving; until ls ~/.jaxhooks/jobs/*/*/stopped_by >/dev/null; "
    slow += "do sleep 0.05; done; sleep 0.2; echo saved"
    (site.project / "job.sh").write_text(job.replace("echo saved", slow))

    def preempt():
        (going,), (peer,) = cloud.hosts("t-0"), cloud.hosts("t-1")
        going.shut_down(), wait_for((going.home / "saving").exists), peer.exit(1)
        cloud.set_state("t", "SUSPENDED")

    output = site.launch(f"{TWO} --max-restarts 0 {JOB}", meanwhile=[preempt], status=75)
    assert "[t-0/0] saved" in output


def test_a_refusal_is_waited_out_when_creating_anew_but_not_at_first(site, cloud):
    cloud.refusals = ["create"]
    assert "ERROR: cannot create now" in site.launch(f"{ONE} {JOB}", status=1)

    def preempt(*refusals):
        cloud.preempt("t")
        cloud.refusals = list(refusals)

    steps = [lambda: preempt("delete", "create"), 10, 10, all_exit(cloud, 0)]
    assert site.launch(f"{ONE} {JOB}", meanwhile=steps).count("will be asked again") == 1
    assert cloud.changes == RECREATED
    steps = [lambda: preempt(*["create"] * 9)]
    assert "ERROR: cannot create now" in site.launch(f"{ONE} {JOB}", meanwhile=steps, status=1)


def test_restarts_are_bounded(site, cloud):
    steps = [lambda: cloud.preempt("t", warning=False)] * 2
    output = site.launch(f"{ONE} --max-restarts 1 {JOB}", meanwhile=steps, status=75)
    assert "The slice t is PREEMPTED. Giving up, as --max-restarts is 1." in output
    assert cloud.changes == RECREATED


def test_a_tpu_that_is_lost_before_the_job_starts_counts_as_a_restart(site, cloud):
    cloud.next_states = ["FAILED"] * 4 + ["ACTIVE"]
    output = site.launch(f"{ONE} {JOB}", meanwhile=[all_exit(cloud, 0)])
    assert "t is FAILED. Restart 1 of 10." in output and cloud.changes == RECREATED


def test_workers_that_are_still_booting_are_waited_for(site, cloud):
    site.launch(f"create {T} --type v5e-8 --spot")
    (host,) = cloud.hosts("t")
    host.set("down")
    site.launch(f"{ONE} {JOB}", meanwhile=[10, lambda: host.set("down", False), all_exit(cloud, 0)])
    assert host.starts == 1


def test_a_healthy_tpu_that_cannot_be_reached_is_left_alone_and_can_be_taken_up_again(site, cloud):
    steps = [lambda: cloud.hosts("t")[0].set("down")]
    assert "Cannot reach t/0" in site.launch(f"{ONE} {JOB}", meanwhile=steps, status=75)
    (host,) = cloud.hosts("t")
    host.set("down", False)
    assert "running already" in site.launch(f"{ONE} {JOB}", meanwhile=[all_exit(cloud, 0)])
    assert cloud.changes == [("create", "t")] and host.starts == 1


def test_a_tpu_that_someone_deletes_is_not_created_again(site, cloud):
    def being_deleted():
        cloud.hosts("t")[0].exit(143)
        cloud.set_state("t", "SUSPENDING", stateInitiator="USER")

    site.launch(f"{ONE} {JOB}", meanwhile=[being_deleted], status=143)
    assert cloud.changes == [("create", "t")]


def test_a_new_tpu_of_the_same_name_is_not_the_supervisors_to_delete(site, cloud):
    def replace():
        cloud.delete("t")
        cloud.create("t", {"tpu": {"nodeSpec": [{"nodeId": "t"}]}})
        cloud.preempt("t")

    assert "t has been deleted." in site.launch(f"{ONE} {JOB}", meanwhile=[replace], status=143)
    assert cloud.changes == RECREATED


def test_a_different_tpu_under_the_name_is_not_deleted_even_if_preempted(site, cloud):
    site.launch(f"create {T} --type v4-8")
    cloud.set_state("t", "SUSPENDED")
    assert "t exists as 1 x v4-8" in site.launch(f"{ONE} {JOB}", status=1)
    assert cloud.changes == [("create", "t")]


def test_stop_is_not_taken_for_a_preemption_even_just_after_one(site, a):
    def sigterm_then_stop():
        a.ready(), a.signal(signal.SIGTERM), a.ended()
        site.launch("stop ssh:a")

    for stop in [lambda: (a.ready(), site.launch("stop ssh:a")), sigterm_then_stop]:
        output = site.launch(f"supervise ssh:a {JOB}", meanwhile=[stop], status=143)
        assert output.endswith("[a] saved\nThe job was stopped.\n")
    assert a.starts == 2


def test_a_plain_host_that_reboots_is_waited_for(site, a, b):
    def goes_down():
        b.reboot(), b.set("down"), a.exit(134)

    steps = [goes_down, lambda: b.set("down", False), 60, lambda: (a.exit(0), b.exit(0))]
    output = site.launch(f"supervise ssh:a,b {JOB}", meanwhile=steps)
    assert "b lost the job without an exit status, as in a reboot. Restart 1 of 10." in output
    assert (a.starts, b.starts) == (2, 2)


def test_a_worker_out_of_reach_is_no_reason_to_give_up_while_its_peer_trains(site, a, b):
    def back():
        b.set("down", False), a.exit(0), b.exit(0)

    site.launch(f"supervise ssh:a,b {JOB}", meanwhile=[lambda: b.set("down"), 10_000, back])
    assert (a.starts, b.starts) == (1, 1)


@pytest.mark.parametrize("state", ["UNKNOWN", "STOPPED", "HIDDEN"])
def test_a_slice_in_a_state_that_it_will_not_leave_is_replaced(site, cloud, state):
    def lose():
        cloud.hosts("t")[0].ready()
        cloud.hosts("t")[0].set("down")
        cloud.nodes["t"]["state"] = state

    output = site.launch(f"{ONE} {JOB}", meanwhile=[lose, all_exit(cloud, 0)])
    assert f"The slice t is {state}. Restart 1 of 10." in output


def test_a_job_that_storage_has_ended_is_started_again(site, a):
    said = "jaxhooks.errors.CheckpointError: Could not save the checkpoint of step 4 in gs://a"
    job = f"[ -e ~/failed ] || {{ touch ~/failed; echo '{said}'; exit 1; }}"
    output = site.launch("supervise ssh:a --no-setup -- bash -c", job)
    assert "a could not save a checkpoint. Restart 1 of 10." in output
    assert output.endswith("The job finished.\n")
