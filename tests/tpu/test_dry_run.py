import shlex
import subprocess
import sys

import pytest

T = "t --zone moon-1"


@pytest.fixture
def dry(site, monkeypatch):
    monkeypatch.setenv("PATH", "")  # there is nothing to run
    return lambda line, *words: site.launch(line.replace(" ", " --dry-run ", 1), *words)


def verbs(output):
    """Each printed command's gcloud verb, or request to a worker."""
    commands = [shlex.split(line, comments=True) for line in output.splitlines()]
    return [
        words[4] if words[0] == "gcloud" else words[-1].split()[-1] for words in commands if words
    ]


def test_a_dry_run_prints_the_commands_that_a_real_one_runs(site, cloud):
    ran = []
    site.gcloud = lambda argv: (ran.append(shlex.join(argv)), cloud.gcloud(argv))[1]
    for line in (f"create {T} --type v6e-16 --slices 2 --spot --project lab", f"delete {T}"):
        printed, changes = site.launch(f"{line} --dry-run"), len(cloud.changes)
        assert not ran
        site.launch(line)
        assert printed.splitlines() == ran and len(cloud.changes) == changes + 1
        ran.clear()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run ssh:a -- true", "report prepare start"),
        ("run ssh:a -f -- true", "report prepare start report"),
        ("supervise ssh:a -- true", "report prepare start report"),
        (f"status {T}", "describe list ssh report"),
        ("logs ssh:a --follow", "report report"),
        ("stop ssh:a,b", "stop stop"),
    ],
)
def test_every_command_has_a_dry_run(dry, line, expected):
    assert verbs(dry(line)) == expected.split()


def test_a_supervised_dry_run_shows_the_recovery_and_no_secret(dry):
    output = dry(f"supervise {T} --type v5p-8 --no-setup --env KEY=hunter2 -- echo", "a $b")
    before, after = output.split("# If the TPU is preempted:\n")
    assert "delete" not in verbs(before)
    assert [v for v in verbs(after) if v in ("delete", "create", "start")] == [
        "delete",
        "create",
        "start",
    ]
    assert '"command": ["echo", "a $b"], "env": ["KEY"]' in output and "hunter2" not in output


def test_a_missing_program_is_named(site, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "ssh is not on PATH. Install the OpenSSH client." in site.launch(
        "status ssh:a", status=1
    )


def test_the_launcher_imports_neither_jax_nor_jaxhooks():
    code = (
        "import sys; from jaxhooks_tpu import cli, packages; packages.toolkit(); "
        "print({'jax', 'jaxhooks', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
