import json
import os
import subprocess
import sys
import zipfile

import pytest
from etils import epath
from hypothesis import given, strategies as st

import jaxhooks as jh
from jaxhooks.checkpointing.manifest import read_record
from jaxhooks.workdir import documents
from jaxhooks.workdir.documents import DamagedDocument, Format
from jaxhooks.workdir.goodput import read_goodput
from tests.checkpointing.stored import resume, save

DEEP = "nested too deeply: the limit is 1,000 levels"
HUGE = "it has 4,294,967,296 bytes, and the limit is 256 MiB"


def deepen(path):
    path.write_text('{"format": 1, "a": ' + "[" * 200_000 + "]" * 200_000 + "}")


def enlarge(path):
    os.truncate(path, 2**32)


def test_a_document_of_this_format_or_an_older_one_is_read():
    content = Format(1).encode({"é": [1]})
    assert Format(2).decode(content, "it", dict) == {"é": [1]}
    assert Format(1).decode(content.decode().encode("utf-16"), "it", dict) == {"é": [1]}


def test_a_newer_format_is_refused_with_its_own_error_and_is_never_damage():
    with pytest.raises(ValueError, match=r"it has format 2, but .* up to format 1\. Upgrade"):
        Format(1, ValueError).decode(Format(2).encode({}), "it", lambda fields: fields["absent"])


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b"{}", b'{"format": "1"}', b'{"format": 0}', b'{"format": 1}']
)
def test_anything_else_is_damage(content):
    with pytest.raises(DamagedDocument):
        Format(1).decode(content, "it", lambda fields: fields["absent"])


@pytest.mark.parametrize(("spoil", "why"), [(deepen, DEEP), (enlarge, HUGE)])
def test_a_manifest_past_a_limit_is_damage(tmp_path, spoil, why):
    for step in (1, 2):
        save(tmp_path, step)
    spoil(tmp_path / "checkpoints/2/manifest.json")
    assert jh.latest_checkpoint(tmp_path) == 1
    with pytest.raises(RuntimeError, match=f"damaged: manifest.json cannot be parsed .*{why}"):
        jh.restore(tmp_path, step=2)


@pytest.mark.parametrize(("spoil", "why"), [(deepen, DEEP), (enlarge, HUGE)])
def test_a_spare_record_past_a_limit_is_ignored_with_one_notice(tmp_path, spoil, why, caplog):
    (tmp_path / "goodput.json").touch()
    spoil(tmp_path / "goodput.json")
    assert [read_goodput(epath.Path(tmp_path)) for _ in range(2)] == [None, None]
    (notice,) = caplog.messages
    assert "goodput.json is damaged" in notice and why in notice


def test_a_dumps_index_is_refused_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "step-1.zip", "w") as archive:
        archive.writestr("index.json", "{}")
        archive.getinfo("index.json").file_size = 2**32
    with pytest.raises(ValueError, match=HUGE):
        jh.debug.DumpReader(tmp_path).names()


@pytest.mark.slow
def test_a_record_may_be_as_large_as_its_manifest_says(tmp_path):
    (tmp_path / "record.json").write_bytes(b'{"step": 1}'.ljust(documents.MOST_BYTES + 1))
    assert read_record(epath.Path(tmp_path)) == {"step": 1}
    (tmp_path / "record.json").unlink()


def test_depth_is_refused_where_pythons_own_limit_was_raised():
    code = """if True:
        import sys
        from jaxhooks.workdir.documents import parse
        sys.setrecursionlimit(10**7)
        assert parse(b"[" * 1000 + b"]" * 1000)
        parse(b"[" * 10**6)"""
    assert DEEP in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()


texts = st.text('[]{}"\\a', max_size=6)
values = st.recursive(texts, lambda x: st.lists(x, max_size=2) | st.dictionaries(texts, x))


def depth_of(value):
    inside = value.values() if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth_of, inside), default=0)


@given(values, st.integers(1, 3))
def test_exactly_what_is_too_deep_is_neither_written_nor_read(value, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "MOST_DEPTH", limit)
        if depth_of(value) <= limit:
            assert documents.parse(documents.serialise(value)) == value
            return
        with pytest.raises(ValueError, match="could not be read back"):
            documents.serialise(value)
        with pytest.raises(DamagedDocument):
            documents.parse(json.dumps(value).encode())


def test_a_save_whose_manifest_could_not_be_read_back_fails(tmp_path, monkeypatch):
    save(tmp_path, 1)
    monkeypatch.setattr(documents, "MOST_BYTES", 100)
    with pytest.raises(RuntimeError, match="could not be read back, since it has"):
        save(tmp_path, 2, keep=lambda checkpoints: [])
    assert jh.latest_checkpoint(tmp_path) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_is_read_as_before(tmp_path, encoding):
    save(tmp_path, 1)
    path = tmp_path / "checkpoints/1/manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert resume(tmp_path).step == 1


@pytest.mark.parametrize(("spoil", "why"), [(deepen, DEEP), (enlarge, HUGE)])
def test_an_export_or_an_evaluators_record_past_a_limit_is_damage(tmp_path, spoil, why):
    for path in (tmp_path / "export.json", tmp_path / "logs/eval/evaluated.json"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        spoil(path)
    with pytest.raises(ValueError, match=f"is damaged .*{why}"):
        jh.load_export(tmp_path)
    with pytest.raises(RuntimeError, match=f"evaluated.json is damaged.*{why}"):
        jh.evaluate_checkpoints(lambda state, batch: {}, None, [None], tmp_path)


def test_a_record_that_is_too_deep_is_damage_though_its_manifest_agrees(tmp_path, monkeypatch):
    save(tmp_path, 1)
    with monkeypatch.context() as patch:
        serialise, deep = documents.serialise, b"[" * 200_000
        patch.setattr(documents, "serialise", lambda v, *a: serialise(v, *a) if a else deep)
        save(tmp_path, 2)
    with pytest.warns(UserWarning, match=f"record.json cannot be parsed .*{DEEP}"):
        assert resume(tmp_path).step == 1
