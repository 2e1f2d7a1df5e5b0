import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import jaxhooks as jh
from jaxhooks.cli import main
from jaxhooks.cli.demo.corpus import Corpus

TEXT = "Über den Fluß läuft der Bär, während die Möwe schön grüßt.\nDann ist Ruhe.\n" * 40


@pytest.mark.heavy
def test_the_demo_learns_a_text_resumes_and_refuses_another(tmp_path):
    text, workdir = tmp_path / "my text.txt", tmp_path / "a run"
    text.write_text(TEXT, encoding="utf-8")

    def demo(steps):
        options = ["--data", text, "--workdir", workdir, "--steps", str(steps)]
        command = [sys.executable, "-m", "jaxhooks", "demo", *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert demo(30).returncode == 0
    second = demo(60)
    assert second.returncode == 0, second.stderr
    assert "Resuming from step 30" in second.stderr
    assert "step 60/60" in second.stderr
    assert jh.latest_checkpoint(workdir) == 60
    loss, baseline = map(float, re.findall(r"([\d.]+) nats a byte", second.stdout))
    assert loss < baseline
    assert "Dann ist" in second.stdout
    assert f"tensorboard '{workdir}'" in second.stdout

    text.write_text(TEXT.upper())
    other = CliRunner().invoke(main, ["demo", f"--data={text}", f"--workdir={workdir}"])
    assert other.exit_code == 1
    assert "trained on another text. Give a new --workdir" in other.output


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_byte_order_mark_and_line_endings_give_the_same_bytes(encoding, newline, tmp_path):
    (tmp_path / "plain").write_bytes(TEXT.encode())
    (tmp_path / "other").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert (
        Corpus.read(tmp_path / "other").fingerprint == Corpus.read(tmp_path / "plain").fingerprint
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"Hi", "too short"),
        (np.random.default_rng(0).bytes(4000), "is not text"),
        (TEXT.encode("cp1252"), "is not text in UTF-8: it has the byte 0xdc. Save it as UTF-8"),
        (TEXT.encode("utf-16"), "is not text in UTF-8: it has the byte 0xff"),
        (("Plain words. " * 99).encode("utf-16-be"), "NUL bytes, as UTF-16 does"),
    ],
    ids=["missing", "empty", "only a mark", "short", "binary", "cp1252", "utf-16", "no mark"],
)
def test_a_bad_file_gets_one_line(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = CliRunner().invoke(main, ["demo", "--data", str(tmp_path / "text")])
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert message in line


def test_the_default_text_holds_out_a_tenth_that_is_not_trained_on():
    corpus = Corpus.default()
    assert len(corpus.held_out) / len(corpus.train) == pytest.approx(1 / 9, abs=0.005)
    train = corpus.train.tobytes()
    prose = [row for row in map(np.ndarray.tobytes, corpus.held_out_rows()) if len(set(row)) > 15]
    assert np.mean([row in train for row in prose]) < 0.1


def test_help_and_importing_start_no_jax():
    check = (
        "import sys, jaxhooks.cli; jaxhooks.debug; assert not {'jax', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
    assert "demo" in CliRunner().invoke(main, ["--help"]).output


def test_utf_8_full_of_symbols_is_kept(tmp_path):
    tree = "".join(f"│   ├── file{number}.py\n" for number in range(100)).encode()
    (tmp_path / "tree").write_bytes(tree)
    assert tree.startswith(Corpus.read(tmp_path / "tree").train[:500].tobytes())
