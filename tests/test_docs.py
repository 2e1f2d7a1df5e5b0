"""The docs' code runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRONT_PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES = [*FRONT_PAGES, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Fragments that cannot run by themselves are marked `py`."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(page):
    script = Path(f"{page.stem}.py").absolute()  # a file, since NaN reports show source lines
    script.write_text("\n".join(blocks(page)))
    names = {"__name__": page.stem}
    exec(compile(script.read_text(), script, "exec"), names)
    return names


def test_the_readmes_program_learns_its_line_and_resumes(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert run(PAGES[0])["result"].state.tolist() == pytest.approx([1, -2, 0.5], abs=1e-3)
    assert "Resuming from step 1000" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_code_runs_in_order(page, tmp_path, monkeypatch, mesh_of):
    mesh_of(8 if page.name == "scaling.md" else 1)
    monkeypatch.chdir(tmp_path)
    assert "jh" in run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, name


def test_the_manual_stays_short():
    def words(*pages):
        return sum(len(page.read_text().split()) for page in pages)

    first = [ROOT / f"docs/{name}.md" for name in ("tour", "training", "steps", "hooks")]
    assert words(PAGES[0], *(ROOT / "docs").glob("*.md")) < 36_000
    assert words(PAGES[0], *first) < 5_000  # half an hour, with its code
