"""What to record and where. Settings reach every process of a job through its environment."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

__version__ = "0.6.0"

VARIABLE = "RANKTRACE"
DEFAULT_MAX_SIZE, LEAST_MAX_SIZE = 8 * 2**30, 2**20
TOKEN_SHARE = 4  # tokens may take one part in so many of a rank's folder
ENDLESS_BATCHES = 2000  # `preflight` reads so many of a loader that may have no end
NEEDED_LIBRARIES = ("numpy", "pyarrow", "wrapt", "xxhash")
FIELD_ROLES = ("tokens", "labels", "loss_mask", "mask", "positions", "segments", "cu_seqlens", "lengths", "ignore")

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_boot")


def unique_name() -> str:
    # From the operating system, so that the job's random state stays as it is.
    return os.urandom(6).hex()


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def parse_size(text: str) -> int:
    """Bytes. A bare number is in MiB."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([MGT])(?:i?B)?)?", text.strip(), re.IGNORECASE)
    if not found:
        raise ValueError(f"{text!r} is no size: give a number of MiB, or one with a unit, as in 500M or 8G")
    return int(float(found[1]) * 1024 ** (2 + "MGT".index((found[2] or "M").upper())))


def size_limits(max_size: int | None, token_cap: int | None) -> tuple[int, int]:
    """Both, in bytes. One that is not given follows from the other."""
    if max_size is None:
        max_size = max(DEFAULT_MAX_SIZE, TOKEN_SHARE * (token_cap or 0))
    if max_size < LEAST_MAX_SIZE:
        raise ValueError("the maximum size must be at least 1 MiB")
    if token_cap is not None and token_cap > max_size // 2:
        raise ValueError("the token cap may be at most half of the maximum size, so that ids have room")
    return max_size, max_size // TOKEN_SHARE if token_cap is None else token_cap


@dataclass(frozen=True)
class Settings:
    folder: str
    launch: str = field(default_factory=unique_name)
    run_id: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    fields: dict[str, str] = field(default_factory=dict)  # the name of the field that has each of FIELD_ROLES
    id_field: str | None = None
    layout: list[tuple[str, int]] = field(default_factory=list)
    max_size: int = DEFAULT_MAX_SIZE
    token_cap: int = DEFAULT_MAX_SIZE // TOKEN_SHARE
    preflight_steps: int = 0  # 0 under `record`
    preflight_batches: int | None = None  # the most to read of any loader
    python: str = field(default_factory=python_version)  # of the process that began the recording

    @property
    def preflight_file(self) -> str:
        """Each rank that has read all its data adds a line: how many such lines mean that all have."""
        return os.path.join(self.folder, f"preflight-{self.launch}.txt")

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """The variables that make child processes record."""
        python_path = os.pathsep.join(filter(None, [_BOOT, base.get("PYTHONPATH")]))
        text = json.dumps(asdict(self))
        # In hex, because launchers write the variables that they pass on into a shell command, unquoted.
        forwarded = dict.fromkeys((f"OMPI_{VARIABLE}", f"PYTHON_{VARIABLE}"), text.encode().hex())
        return {VARIABLE: text, **forwarded, "PYTHONPATH": python_path}

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        return cls(**json.loads(text))
