"""The built wheels work outside the checkout: alone in a new environment, and beside a user's own `recorder.py`."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from ranktrace.format.events import TokenizerFile
from ranktrace.settings import NEEDED_LIBRARIES
from ranktrace_analyzer import Trace
from tests.support.commands import ranktrace
from traces.cases import FOLDER, examples
from traces.record import record

TRAINS = """
import numpy, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(torch.arange(8.0)[:, None], 2):
    model(batch).sum().backward()
    optimizer.step()
print("numpy", numpy.__version__)
"""
JOB = "import analyzer, recorder, ranktrace; print(analyzer.OWNER, recorder.OWNER, ranktrace.__file__)" + TRAINS


def build_wheel(project, folder):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=project, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(FOLDER.parent, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(wheel):
    with zipfile.ZipFile(wheel) as opened:
        opened.extractall(wheel.parent / "site")
    return wheel.parent / "site"


class Environment:
    """A new virtual environment, which gets the newest libraries that pip can find."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, command):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RANKTRACE"))
        }
        environment["PATH"] = f"{self.python.parent}{os.pathsep}{environment['PATH']}"
        return subprocess.run(command, shell=True, cwd=self.folder, env=environment, capture_output=True, text=True)

    def output(self, command, status=0):
        done = self.run(command)
        assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def libraries(self):
        return {each["name"].lower() for each in json.loads(self.output("pip list --format json"))} - {
            "pip",
            "setuptools",
        }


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
    assert done.stdout.splitlines()[0] == f"mine mine {installed / 'ranktrace' / '__init__.py'}"
    assert "all 8 samples" in run(tmp_path, [installed], "check", "run").stdout


def test_the_wheel_alone_runs_every_command_on_a_fine_tune_that_was_recorded_elsewhere(wheel, tmp_path, monkeypatch):
    record(next(example for example in examples() if str(example) == "sharegpt-roles/broken"), tmp_path / "run")
    laptop = Environment(tmp_path)
    laptop.output(f"pip install --quiet --no-compile {wheel}")
    assert not {"torch", "transformers"} & laptop.libraries()

    # Only the tokenizer in the trace can spell the text's own words.
    text = laptop.output("ranktrace show run --sample 0")
    assert text == ranktrace("show", tmp_path / "run", "--sample", 0).output
    checked = laptop.output("ranktrace check run", 1)
    assert checked == ranktrace("check", tmp_path / "run").output and "\N{HORIZONTAL ELLIPSIS}" not in text
    assert json.loads(laptop.output("ranktrace check run --format json", 1))["verdict"] == "faults"
    assert "role-unknown" in laptop.output("ranktrace check run --format markdown --text", 1)
    (file,) = Trace(tmp_path / "run").run.all(TokenizerFile)
    (tmp_path / "tokenizer.json").write_text(file.json, "utf-8")
    options = "--tokenizer tokenizer.json --role 'user=<|im_start|>human' --role 'assistant=<|im_start|>gpt'"
    named = laptop.run(f"ranktrace check run --verbose {options}").stdout
    monkeypatch.chdir(tmp_path)
    assert "role-order" in named and named == ranktrace("check", "run", "--verbose", *shlex.split(options)).output
    assert "train loader" in laptop.output("ranktrace show run")
    assert "rank 0" in laptop.output("ranktrace show run --step 1 --rank 0")
    assert "may QUOTE" in laptop.output("ranktrace report run --text -o quoting.html")
    assert "It is redacted" in laptop.output("ranktrace report run -o redacted.html")
    laptop.output("ranktrace bundle run -o bug.zip && ranktrace bundle run --text all --losses -o text.zip")
    assert laptop.output("ranktrace show text.zip --sample 0") == text
    assert "error[role-unknown]" in laptop.output("ranktrace check bug.zip", 1)
    assert "equal" in laptop.output("ranktrace diff run bug.zip")
    assert "ShareGPT" in laptop.output("ranktrace explain role-unknown")
    assert laptop.output("ranktrace record -o other -- python -c 'print(1)'") == "1\n"


def test_the_recorder_alone_records_or_says_what_mends_it(tmp_path):
    cluster = Environment(tmp_path)
    alone = build_wheel(FOLDER.parent / "recorder", tmp_path / "wheel")
    cluster.output(f"pip install --quiet --no-compile {alone}")
    assert cluster.libraries() == {"ranktrace-recorder", *NEEDED_LIBRARIES}
    assert "only `ranktrace record`" in cluster.run("ranktrace check run").stderr

    command = "ranktrace record -o run -- python job.py"
    # pyarrow 26 and later refuse to load beside numpy 1, which this Python is too new to have.
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "numpy.py").write_text("__version__ = '1.26.4'")
    assert cluster.run(f"PYTHONPATH=old {command}").stderr.endswith("pip install --upgrade 'pyarrow<26'\n")

    cluster.output("pip uninstall --quiet --yes xxhash")
    done = cluster.run(command)
    assert (done.returncode, done.stdout) == (2, "") and "The job was not started" in done.stderr
    assert not (tmp_path / "run").exists()
    cluster.output(done.stderr.partition("run: ")[2])

    # torch comes from the tests' own environment, after the new one's libraries.
    site = Path(torch.__file__).parent.parent
    (tmp_path / "job.py").write_text(f"import sys; sys.path.append({str(site)!r})\n{TRAINS}")
    cluster.output(command)
    assert "all 8 samples" in ranktrace("check", tmp_path / "run").output
