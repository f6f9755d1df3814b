"""The commands and snippets in the docs run as written, and the generated pages are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import pages

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "traces/README.md"]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run_commands(page, folder):
    """Runs each line but those that run make, which is what runs this test. Returns all that they print."""
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    printed = ""
    for line in (line for block in blocks(page, "sh") for line in block.splitlines() if not line.startswith("make ")):
        done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == line.endswith("# exits with 1"), f"{line}\n{done.stdout}{done.stderr}"
        printed += done.stdout
    return printed


def test_tutorial(tmp_path):
    (tmp_path / "train.py").write_text(blocks("docs/tutorial.md", "python")[0])
    printed = run_commands("docs/tutorial.md", tmp_path)
    assert all(block.strip() in printed for block in blocks("docs/tutorial.md", "text")), printed
    assert (tmp_path / "report.html").exists()


def test_readme(tmp_path):
    (tmp_path / "train.py").write_text(blocks("docs/tutorial.md", "python")[0].replace("dist.get_rank()", "0"))
    assert "clean: no findings" in run_commands("README.md", tmp_path)
    assert (tmp_path / "bug.zip").exists()
    assert blocks("README.md", "text")[0] in (ROOT / "traces/padded-gather/broken.txt").read_text(encoding="utf-8")


def test_examples_page():
    assert "9 of 65 packs" in run_commands("traces/README.md", ROOT)


@pytest.mark.parametrize("snippet", blocks("docs/python-api.md", "python"), ids=["guard", "tables", "rule"])
def test_python_api(snippet, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "assert " in snippet
    exec(snippet, names := {})
    if test := names.get("test_data_pipeline"):
        test(tmp_path)


def test_generated_pages_are_current():
    written = {
        path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("docs/rules/*"), ROOT / "docs/trace-format.md"]
    }
    assert written == pages(), "run `make docs`"


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8"))
    ]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
