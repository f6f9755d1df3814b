"""A job cannot tell that it is recorded by looking at functions, warnings, threads, its objects or its children."""

import glob
import importlib.util
import json
import os
import sys

import pytest

from _ranktrace_tripwire import INSTALLERS
from tests.recorder.harness import RUN_JOB


def both(lab, job):
    bare, recorded = lab.fork(job, trace=None), lab.fork(job)
    assert bare.finish().said and not recorded.finish().warnings
    return bare.said, recorded.said


@pytest.mark.parametrize("libraries", [False, True], ids=["torch", "every library"])
def test_every_wrapped_function_looks_like_its_original(lab, libraries):
    if libraries:
        pytest.importorskip("lightning")
    installed = [name for name in INSTALLERS if importlib.util.find_spec(name.partition(".")[0])]
    modules = [name for name in installed if libraries or name.startswith("torch.")]
    (facts,) = lab.record(*RUN_JOB, "unchanged:introspects", *modules).finish().said
    assert (facts["differences"], facts["missing"], facts["pickled"]) == ([], [], True)
    assert facts["wrapped"] >= (75 if libraries else 35)


@pytest.mark.parametrize("job", ["chooses_options_by_signature", "warns", "fails", "joins_threads"])
def test_the_job_sees_what_it_would_unrecorded(lab, job):
    bare, recorded = both(lab, f"unchanged:{job}")
    assert recorded == bare


def test_a_model_that_calls_itself_loses_no_more_than_a_few_frames(lab):
    (bare,), (recorded,) = both(lab, "unchanged:recurses")
    assert bare["deepest"] - 1 <= recorded["deepest"] <= bare["deepest"] < 339


def test_nothing_of_the_jobs_is_kept_alive(lab):
    (bare,), (recorded,) = both(lab, "unchanged:lets_go")
    assert recorded == bare and bare["alive"] == [] and bare["watched"] > 40


def test_a_tokenizer_is_let_go_and_still_described_as_it_last_was(lab):
    pytest.importorskip("transformers")
    assert lab.fork("unchanged:lets_go_of_its_tokenizer").finish().said == [{"alive": [False, False]}]
    (event,) = lab.trace().run.events("tokenizer")
    assert event["pad"] == event["eos"] == 50256 and lab.trace().run.events("tokenizer-file")


LOOKS_AROUND = """
import sys
facts = {"modules": sorted(sys.modules), "path": sys.path[1:]}
import json, tokenize
facts["own module"] = getattr(tokenize, "MINE", None)
if sys.version_info >= (3, 4):
    import importlib.util
    importlib.util.find_spec("torch")
facts["later modules"] = sorted(sys.modules)
print(json.dumps(facts))
"""
OTHER_PYTHONS = sorted(glob.glob(os.path.expanduser("~/.pyenv/versions/*/bin/python")))


@pytest.mark.parametrize("own_customization", [False, True])
def test_a_child_that_never_imports_torch_runs_as_it_would_unrecorded(lab, own_customization):
    (lab.folder / "tokenize.py").write_text("MINE = True")
    (lab.folder / "child.py").write_text(LOOKS_AROUND)
    (lab.folder / "site").mkdir()
    if own_customization:
        (lab.folder / "site" / "sitecustomize.py").write_text("import sys; sys.stderr.write('customized\\n')")
    pythons = [sys.executable, f"{sys.executable} -I", f"PYTHONPATH= {sys.executable}", *OTHER_PYTHONS]
    command = ["sh", "-ec", "; ".join(f"{python} child.py" for python in pythons)]
    environment = {"PYTHONPATH": str(lab.folder / "site"), "PYTHONDONTWRITEBYTECODE": "1"}
    bare, recorded = lab.command(*command, environment=environment), lab.record(*command, environment=environment)
    assert recorded.finish().said == bare.finish().said and len(bare.said) == len(pythons)
    # `record` is itself a Python, and ends with a line of its own.
    assert recorded.errors.splitlines()[int(own_customization) : -1] == bare.errors.splitlines()


def test_a_child_that_imports_only_datasets_does_not_load_the_recorder(lab):
    pytest.importorskip("datasets")
    script = (
        "import json, sys, datasets; print(json.dumps({'ours': [name for name in sys.modules if 'ranktrace' in name]}))"
    )
    assert lab.record(sys.executable, "-c", script).finish().said == [{"ours": []}]


@pytest.mark.parametrize("prefix", ["", "PYTHONPATH= "], ids=["inherited", "overwritten"])
def test_a_child_is_recorded_from_its_import_of_torch_whatever_it_did_to_its_environment(lab, prefix):
    script = "import os; os.environ.clear(); import torch; list(torch.utils.data.DataLoader(range(8), 4))"
    lab.record("sh", "-c", f"{prefix}{sys.executable} -c {json.dumps(script)}").finish()
    assert lab.batches() == [[0, 1, 2, 3], [4, 5, 6, 7]]
