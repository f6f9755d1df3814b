"""A Slurm cluster of two nodes on loopback, for the length of a `with` block."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "srun", "munged")
NODES = ("one", "two")
SETTINGS = """
ClusterName=ranktrace
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=17001
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=17002
PartitionName=all Nodes=one,two Default=YES State=UP
"""


def can_run():
    """Its daemons set their groups, which a user who is root only in a namespace may not."""
    return all(map(shutil.which, PROGRAMS)) and Path("/proc/self/setgroups").read_text().strip() == "allow"


@contextlib.contextmanager
def cluster(folder):
    """Gives the variables that its commands need. It listens on every address, so use a network with only loopback."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "slurm.conf").write_text(
        SETTINGS.format(host=socket.gethostname(), user=getpass.getuser(), folder=folder)
    )
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [
        "munged",
        "--foreground",
        "--force",
        *(f"--{option}={folder}/munge.{end}" for option, end in files.items()),
    ]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "log.txt", "w"))
        for command in (munge, ["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in NODES)):
            daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            time.sleep(1)
        yield variables
