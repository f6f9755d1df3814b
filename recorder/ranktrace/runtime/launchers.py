"""What launchers and schedulers tell a process through its environment."""

import os

from ranktrace.format.digest import digest_bytes

# MPI's come first: under Slurm, mpirun starts one task a node, which then starts the ranks.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _place(rank_variable: str, world_variable: str) -> tuple[int, int] | None:
    own, world = _number(rank_variable), _number(world_variable)
    return (own, world) if own is not None and world and own < world else None


def rank() -> tuple[int, int] | None:
    """With the world size."""
    return _place("RANK", "WORLD_SIZE")


def task() -> tuple[int, int] | None:
    """Its number among several tasks that MPI or Slurm started together, and their count."""
    places = (_place(*variables) for variables in _TASK_VARIABLES)
    return next((place for place in places if place and place[1] > 1), None)


def restart() -> int:
    return _number("TORCHELASTIC_RESTART_COUNT") or _number("SLURM_RESTART_COUNT") or 0


def master() -> int | None:
    """Tells apart runs that go on at once under one run id."""
    address = os.environ.get("MASTER_ADDR")
    return digest_bytes(os.fsencode(f"{address}:{os.environ.get('MASTER_PORT')}")) >> 33 if address else None


def run_id() -> str:
    rendezvous = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if rendezvous != "none":
        return rendezvous
    # Not MASTER_ADDR: nodes may know one master by different names.
    port = _number("MASTER_PORT")
    return os.environ.get("SLURM_JOB_ID") or (f"port-{port}" if port else os.environ.get("PMIX_NAMESPACE", ""))
