"""Records jobs on real cluster libraries and under real launchers, and checks the verdicts. It is no part of CI."""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ranktrace_analyzer import RanktraceError, Trace
from tests.clusters import slurm
from tests.support.environments import QUIET, install

HERE = Path(__file__).parent
TORCHRUN = "{record} torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 {jobs}"
NODE_TORCHRUN = "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1"
SLURM, MPI = "SLURM_PROCID SLURM_NTASKS", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE"
SRUN, MPIRUN = "srun --nodes 2 --ntasks 2", "mpirun --allow-run-as-root --oversubscribe -n 2"
# Two names of this machine stand for two nodes.
REMOTE_MPIRUN = f"{MPIRUN} --host one,two --mca plm_rsh_agent remote --mca oob_tcp_if_include lo"
HOSTS = "printf 'one slots=1\\ntwo slots=1\\n' > hosts"
REMOTE_DEEPSPEED = "deepspeed --hostfile hosts --no_ssh_check --master_addr 127.0.0.1"


class Case(NamedTuple):
    name: str
    script: str
    finds: str = ""
    passes: str = "duplicate-samples"
    steps: range | None = None


CASES = [
    Case("zero, resumed", f"{TORCHRUN} zero first && {TORCHRUN} zero second", "", "resume-replay", range(4, 7)),
    Case(
        "zero, replayed", f"{TORCHRUN} zero first && {TORCHRUN} zero second fault", "resume-replay", steps=range(4, 10)
    ),
    Case("deepspeed pipeline", f"{TORCHRUN} deepspeed_pipeline", "", "peer-batch-mismatch", range(1, 7)),
    Case("deepspeed pipeline, own seeds", f"{TORCHRUN} deepspeed_pipeline fault", "peer-batch-mismatch", ""),
    Case("megatron groups", f"{TORCHRUN} megatron_groups", "", "peer-batch-mismatch"),
    Case("megatron groups, world rank", f"{TORCHRUN} megatron_groups fault", "peer-batch-mismatch", ""),
    Case("megatron blend", f"{TORCHRUN} megatron_blend", "", "mixture-shares"),
    Case("grain", f"{TORCHRUN} grain", "", ""),
    Case("grain, not split", f"{TORCHRUN} grain fault", "duplicate-samples", ""),
    Case("webdataset", f"{TORCHRUN} webdataset"),
    Case("webdataset, not split", f"{TORCHRUN} webdataset fault", "duplicate-samples", ""),
    Case("deepspeed launcher", "{record} deepspeed --num_accelerators 2 --master_addr 127.0.0.1 {jobs} trains"),
    Case("deepspeed launcher, two nodes", f"{HOSTS} && {{record}} {REMOTE_DEEPSPEED} {{jobs}} trains"),
    Case("mpirun", f"{{record}} {MPIRUN} python {{jobs}} predicts {MPI}", "", "result-missing"),
    Case("mpirun, record inside", f"{MPIRUN} {{record}} python {{jobs}} predicts {MPI} fault", "dropped-samples", ""),
    Case("mpirun, two nodes", f"{{record}} {REMOTE_MPIRUN} -x GLOO_SOCKET_IFNAME {{python}} {{jobs}} trains {MPI}"),
    Case("srun", f"{{record}} {SRUN} python {{jobs}} predicts {SLURM}", "", "result-missing"),
    Case("srun, record inside", f"{SRUN} {{record}} python {{jobs}} trains {SLURM} fault", "duplicate-samples", ""),
    Case("srun, torchrun", f"{SRUN} {{record}} sh -c '{NODE_TORCHRUN} {{jobs}} trains'"),
]


def what_is_wrong(case, folder):
    trace = Trace(folder / "trace")
    report = trace.check()
    if len(trace.attempts) > 1 or trace.run.ranks != [0, 1]:
        return f"its attempts have the ranks {[run.ranks for run in trace.attempts]}"
    if " ".join(sorted({each.rule for each in report.faults})) != case.finds or report.doubts:
        return f"{report.verdict}: {[each.message for each in report.faults] or report.doubts}"
    if case.passes and case.passes not in {each.rule for each in report.rules if each.status == "passed"}:
        return f"{case.passes} did not pass"
    steps = trace.run.table("updates", "kind", "step").filter(rank=0, kind="step")["step"].to_list()
    return f"its steps are {steps}" if case.steps and steps != list(case.steps) else None


def run_case(case, programs, variables, work):
    folder = work / "runs" / re.sub(r"\W+", "-", case.name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    words = {"record": [programs / "ranktrace", "record", "-o", "trace", "--"], "python": [programs / "python"]}
    words["jobs"] = [HERE / "jobs.py"]
    script = case.script.format_map({name: shlex.join(map(str, own)) for name, own in words.items()})
    places = {
        "PATH": os.pathsep.join(map(str, (HERE / "bin", programs, os.environ["PATH"]))),
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
    }
    with open(folder / "log.txt", "w") as log:
        environment = os.environ | QUIET | places | variables
        subprocess.run(["timeout", "300", "sh", "-c", script], cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        wrong = what_is_wrong(case, folder)
    except RanktraceError as error:
        wrong = str(error)
    print(f"WRONG {case.name}: {wrong}; see {folder}" if wrong else f"ok    {case.name}", flush=True)
    return not wrong


def can_run(case):
    if "srun " in case.script:
        return slurm.can_run()
    return "mpirun " not in case.script or bool(shutil.which("mpirun"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose name matches")
    parser.add_argument("--python", default="python3.11", help="for the libraries, which have no builds for 3.15")
    parser.add_argument("--work", type=Path, default=Path("build/clusters"), help="for the environment and traces")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = options.work.resolve()
    programs = install(work / "libraries", options.python, HERE / "requirements.txt")
    if not options.isolated:  # launchers listen on every address, so they get a network that has only loopback
        # Slurm resolves no name where 127.0.0.1 is the only address.
        inner = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && exec "$@"'
        again = [sys.executable, "-m", "tests.clusters", *sys.argv[1:], "--isolated"]
        as_root = ["--map-root-user"] if os.getuid() else []
        os.execvp("unshare", ["unshare", "--net", "--uts", *as_root, "sh", "-c", inner, "sh", *again])
    chosen = [case for case in CASES if re.search(options.pattern, case.name)]
    for case in chosen:
        if not can_run(case):
            print(f"left  {case.name}: its launcher is not installed, or needs root")
    chosen = list(filter(can_run, chosen))
    needs_slurm = any("srun " in case.script for case in chosen)
    with slurm.cluster(work / "slurm") if needs_slurm else contextlib.nullcontext({}) as variables:
        results = [run_case(case, programs, variables, work) for case in chosen]
    print(f"{sum(results)} of {len(results)} are right")
    sys.exit(not all(results))


main()
