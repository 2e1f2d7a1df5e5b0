"""A server reads parts of values, and writes what it receives."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import basic_indices

import jaxhooks as jh
from jaxhooks.debug.remote.console import Console
from jaxhooks.debug.watch.slices import index_in_words, parse_index, places_in_whole
from tests.debug.web import jobs


@given(basic_indices((2, 3, 4)))
def test_a_slice_in_words_picks_what_numpy_does(index):
    text = index_in_words(index)
    assert index_in_words(f" [{text}] ") == text
    part = jobs.grid(1)[parse_index(text)]
    np.testing.assert_array_equal(part, jobs.grid(1)[index])
    assert tuple(len(places) for _, places in places_in_whole((2, 3, 4), text)) == part.shape


@given(st.sampled_from(["x", "1,,2", "1.5", "None", "[0], [1]", "__import__('os')", "1:2:3:4"]))
def test_other_text_is_no_slice(text):
    with pytest.raises(ValueError, match="is no slice"):
        parse_index(text)


def test_a_slice_of_a_value_beyond_the_limit_can_be_read():
    with jh.debug.DebugServer(hold=True, max_bytes=64) as server, jobs.training(server) as job:
        with pytest.raises(ValueError, match="Ask for its summary or a slice"):
            job.read("grid")
        part = job.read("grid", index=np.s_[1, :2, ::-1])["grid"]
        np.testing.assert_array_equal(part, jobs.grid(1)[1, :2, ::-1])
        assert job.read("grid", summary=True, index="..., 3")["grid"].mean == 13
        with pytest.raises(ValueError, match=r"the shape \(2, 3, 4\), so \[2\] fails"):
            job.read("grid", index=2)
        with pytest.raises(TypeError, match="whole numbers, slices"):
            job.read("grid", index=[0, 1])


def test_the_console_prints_a_slice_and_still_takes_a_class_of_letters(capsys):
    console = Console(hold=True)
    with console.server as server, jobs.training(server):
        capsys.readouterr()
        for line in ("print grid[1, 2]", "print grid [1,2,3]", "print state/[w]"):
            console.onecmd(line)
        lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("grid[1, 2]  float32[4]: min 20") and lines[1] == "[20 21 22 23]"
    assert lines[2] == "grid[1, 2, 3]  float32[]: 23" and lines[3].startswith("state/w  float32[4]")


def test_all_that_arrives_is_dumped_and_no_job_replaces_anothers(tmp_path):
    with jh.debug.DebugServer(hold=True, dump=tmp_path) as server:
        for name in ("first", "second"):
            with jobs.training(server, name) as job:
                job.read("grid" if name == "first" else "batch")
                job.read("grid", summary=True)
                job.read("grid", index=0)
                job.watch("grid", every_steps=10)
    first, second = map(jh.debug.DumpReader, (tmp_path, tmp_path / "job-2"))
    assert first.steps() == second.steps() == [1, 10, 20]
    assert first.names(1) == ["grid", "grid[0]"] and "batch/id" in second.names(1)
    for step in first.steps():
        np.testing.assert_array_equal(first.read("grid", step), jobs.grid(step))
    assert second.read("grid", 1).max == 23
    with pytest.raises(ValueError, match="has dumps already"):
        jh.debug.DebugServer(dump=tmp_path).start()
