"""The built wheel works outside the checkout: with no torch, and beside a user's `recorder.py` and `analyzer.py`."""

import os
import subprocess
import sys
import zipfile

import pytest

from traces.cases import FOLDER

JOB = """
import analyzer, recorder, ranktrace, torch
print(analyzer.OWNER, recorder.OWNER, ranktrace.__file__)
model = torch.nn.Linear(1, 1)
for batch in torch.utils.data.DataLoader(torch.arange(8.0)[:, None], 2):
    model(batch)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=FOLDER.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def run(folder, path, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-m", "ranktrace_analyzer", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_checks_and_reports_with_no_torch(installed, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('torch is not installed')")
    bundle = FOLDER / "masked-packs" / "broken.zip"
    assert run(tmp_path, [tmp_path, installed], "check", bundle).stdout == bundle.with_suffix(".txt").read_text()
    assert run(tmp_path, [tmp_path, installed], "report", bundle, "-o", "report.html").returncode == 0
    assert "9 of 65 packs" in (tmp_path / "report.html").read_text()


def test_records_beside_modules_named_like_its_folders(installed, tmp_path):
    for name in ("recorder", "analyzer"):
        (tmp_path / f"{name}.py").write_text("OWNER = 'mine'")
    (tmp_path / "job.py").write_text(JOB)
    done = run(tmp_path, [installed], "record", "-o", "run", sys.executable, "job.py")
    assert done.stdout == f"mine mine {installed / 'ranktrace' / '__init__.py'}\n"
    assert "read all 8" in run(tmp_path, [installed], "check", "run").stdout
