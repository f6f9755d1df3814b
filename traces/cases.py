"""The runs of each example case: its broken job, the fixed twin, and any variants that case.toml lists."""

import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclass
class Example:
    case: str
    name: str
    ranks: int
    args: list[str]
    finds: list[str]  # the rules that give an error or a warning
    allows: list[str] = field(default_factory=list)  # also true of the run
    samples: list[int] | None = None  # what the first rule in `finds` names
    crashes: bool = False
    record: list[str] = field(default_factory=list)  # options for `ranktrace record`
    shares: list[str] = field(default_factory=list)  # options for `ranktrace bundle`
    starts: int = 1  # how often the command is run, in one folder

    @property
    def bundle(self) -> Path:
        return FOLDER / self.case / f"{self.name}.zip"

    @property
    def expected(self) -> Path:
        return self.bundle.with_suffix(".txt")

    @property
    def command(self) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]
        launcher = [*torchrun, str(self.ranks)] if self.ranks > 1 else []
        return [sys.executable, *launcher, str(FOLDER / self.case / "job.py"), *self.args]

    def __str__(self) -> str:
        return f"{self.case}/{self.name}"


def examples() -> list[Example]:
    found = []
    for path in sorted(FOLDER.glob("*/case.toml")):
        case = tomllib.loads(path.read_text())
        shared = {key: case[key] for key in ("ranks", "record", "shares", "starts") if key in case}
        shared["case"] = path.parent.name
        truth = {key: case[key] for key in ("finds", "allows", "samples", "crashes") if key in case}
        found.append(Example(**shared, name="broken", args=[], **truth))
        found.append(Example(**shared, name="fixed", args=["--fixed"], finds=[]))
        found += [Example(**shared | variant) for variant in case.get("variant", ())]
    return found
