"""Runs `preflight` and `record` on the fine-tuning frameworks, through their own commands. It is no part of CI."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ranktrace_analyzer import RanktraceError, Trace
from tests.frameworks.data import TOKENIZER
from tests.frameworks.jobs import FRAMEWORKS
from tests.support.environments import QUIET, RANKTRACE, install

HERE = Path(__file__).parent
# Modules that need a GPU library as they are imported, and that these jobs never use.
EMPTIED = {"llamafactory": ["torchaudio.py"], "axolotl": ["axolotl/monkeypatch/trainer/__init__.py"]}


def make_model(name, programs, work):
    model = work / "models" / name
    if not model.exists():
        (draft := model.with_suffix(".part")).mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, HERE / "models.py", "transformers", draft, TOKENIZER], check=True)
        if name in ("litgpt", "torchtune"):
            subprocess.run([programs / "python", HERE / "models.py", name, draft], check=True)
        draft.rename(model)
    return model


def what_is_wrong(case, folder, how):
    trace = Trace(folder / how)
    report = trace.check()
    if case.finds is None:
        shown = subprocess.run([*RANKTRACE, "show", trace.path, "--sample", "5"], capture_output=True, text=True)
        if report.verdict != "clean":
            return f"{report.verdict}: {[each.message for each in report.faults] or report.doubts}"
        return None if "sacks of" in shown.stdout and "of chats.jsonl" in shown.stdout else "no text or line is shown"
    found = [each for each in report.faults if each.rule in case.finds.split("|")]
    if not found or len(found) < len(report.faults):
        return f"found {[each.rule for each in report.faults]}"
    lines = sorted({origin["number"] for each in found for origin in each.origins})
    return f"named lines {lines}" if case.lines not in (None, lines) else None


def run_case(framework, case, how, programs, model, work):
    folder = work / "runs" / framework.__name__ / re.sub(r"\W+", "-", f"{case.name} {how}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [*RANKTRACE, how, "-o", how, "--", *framework(folder, model, case)]
    places = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "HF_HOME": str(folder / "cache")}
    with open(folder / "log.txt", "w") as log:
        subprocess.run(command, cwd=folder, env=os.environ | QUIET | places, stdout=log, stderr=log)
    try:
        wrong = what_is_wrong(case, folder, how)
    except RanktraceError as error:
        wrong = str(error)
    if how == "preflight" and [*folder.glob("out/**/*.safetensors"), *folder.glob("out/**/*.p[t]*")]:
        wrong = "a model was saved"
    label = f"{framework.__name__}, {how}, {case.name}"
    print(f"WRONG {label}: {wrong}; see {folder}" if wrong else f"ok    {label}", flush=True)
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only lines like `swift, record, healthy` that match")
    parser.add_argument("--python", default="python3.11", help="for the frameworks, which have no builds for 3.15")
    parser.add_argument("--work", type=Path, default=Path("build/frameworks"), help="for environments and traces")
    options = parser.parse_args()
    work, results = options.work.resolve(), []
    for framework, cases in FRAMEWORKS.items():
        name = framework.__name__
        runs = [(case, how) for case in cases for how in ("preflight", "record")]
        if runs := [(case, how) for case, how in runs if re.search(options.pattern, f"{name}, {how}, {case.name}")]:
            requirements = HERE / "requirements" / f"{name}.txt"
            programs = install(work / name, options.python, requirements, EMPTIED.get(name, ()))
            model = make_model(name, programs, work)
            results += [run_case(framework, case, how, programs, model, work) for case, how in runs]
    print(f"{sum(results)} of {len(results)} are right")
    sys.exit(not all(results))


main()
