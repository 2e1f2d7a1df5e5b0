"""What a killed export or save leaves is removed by the next, and nothing else is."""

import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxhooks as jh

WRITERS = {
    "export": lambda path: jh.export(lambda w, x: w * x, 2.0, np.ones(1, "f4"), path),
    "safetensors": lambda path: jh.save_safetensors({"w": np.ones(2)}, f"{path}.safetensors"),
}
STALLS = """
import os, sys, numpy as np, jaxhooks as jh
def stall(descriptor):
    print(flush=True)
    sys.stdin.read()
os.fsync = stall
if sys.argv[1] == "export":
    jh.export(lambda w, x: w * x, 2.0, np.ones(1, "f4"), sys.argv[2])
else:
    jh.save_safetensors({"w": np.ones(2)}, sys.argv[2] + ".safetensors")
"""


def hidden(folder):
    return {path.name for path in folder.glob(".*")}


def left_by(host, folder):
    (folder / ".safetensors-abcdefgh/safetensors").mkdir(parents=True)
    (folder / ".safetensors-abcdefgh/lock").write_text(host)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
def test_a_writers_folder_stays_while_it_lives_and_goes_once_it_is_killed(kind, tmp_path):
    command = [sys.executable, "-c", STALLS, kind, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"\n"
        (private,) = hidden(tmp_path)
        drafts = set((tmp_path / private).rglob("*"))
        WRITERS[kind](tmp_path / "b")
        assert set((tmp_path / private).rglob("*")) == drafts
        writer.kill()
    WRITERS[kind](tmp_path / "a")
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.slow
def test_writers_side_by_side_never_remove_each_others_files(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(WRITERS["safetensors"], [tmp_path / str(n) for n in range(200)]))
    assert len(list(tmp_path.glob("*.safetensors"))) == 200
    assert not hidden(tmp_path)


def test_only_what_an_export_has_left_is_removed(tmp_path):
    for name in (".export-k3j9x0aa/export/weights.npz", ".export-settings/mine", "kept/export/w"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / ".export-link").symlink_to(tmp_path / "kept")
    (tmp_path / ".export-file").touch()
    WRITERS["export"](tmp_path / "a")
    assert hidden(tmp_path) == {".export-settings", ".export-link", ".export-file"}
    assert os.listdir(tmp_path / "kept") == ["export"]


@pytest.mark.parametrize(("host", "stays"), [("another", True), (os.uname().nodename, False)])
def test_where_locks_bind_one_node_another_nodes_folder_stays(host, stays, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxhooks.workdir.disks.locks_bind_one_node", lambda folder: True)
    left_by(host, tmp_path)
    WRITERS["safetensors"](tmp_path / "a")
    assert bool(hidden(tmp_path)) == stays


def test_where_there_are_no_locks_a_save_works_and_removes_nothing(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    left_by("another", tmp_path)
    WRITERS["safetensors"](tmp_path / "a")
    assert sorted(os.listdir(tmp_path)) == [".safetensors-abcdefgh", "a.safetensors"]
