"""The options of `ranktrace record`, and the `ranktrace` command of an install that only records."""

import argparse
import contextlib
import glob
import os
import re
import shlex
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from ranktrace.launch import LaunchError
from ranktrace.launch.libraries import require_libraries
from ranktrace.launch.running import die_by_signal, launch
from ranktrace.settings import DEFAULT_MAX_SIZE, FIELD_ROLES, Settings, __version__, parse_size, size_limits

SUMMARY = "Run COMMAND, unedited, and record where its samples go. Exits with its status."
LAYOUT_HELP = "The parallel layout, outermost dimension first."
ROLE_HELP = "Text that begins a turn, where no chat template marks it."
FIELD_HELP = "The batch field that has a role, as in labels=target or loss_mask=keep."
TOKENIZER_HELP = "The tokenizer that made the ids: a tokenizer.json, or its folder."
MAX_SIZE_HELP = f"The most that each rank's folder may hold, as in 500M. Default: {DEFAULT_MAX_SIZE // 2**30}G."
TOKEN_CAP_HELP = "How much of that may be tokens. Default: a quarter."
REFUSED = 2
_LISTING_SECONDS = 1.0
_NOTHING_RECORDED = (
    "recording ended, and no process wrote a trace. One begins with a DataLoader or a torch model. If the job runs on "
    "other machines or in a container, put `ranktrace record` in front of its command there"
)


def parse_layout(text: str) -> dict[str, int]:
    parts = [re.fullmatch(r"\s*([A-Za-z]\w*)=([1-9]\d*)\s*", part) for part in text.split(",")] if text else []
    if not all(parts):
        raise argparse.ArgumentTypeError("write NAME=SIZE for each dimension, outermost first, as in dp=4,tp=2")
    return {part[1]: int(part[2]) for part in parts if part}


def parse_role(text: str) -> tuple[str, str]:
    role, _, marker = text.partition("=")
    if not role.isidentifier() or not marker.strip():
        raise argparse.ArgumentTypeError("write ROLE=MARKER, as in user=USER:")
    return role, marker


def parse_field(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    if role not in FIELD_ROLES or not name:
        raise argparse.ArgumentTypeError(f"write ROLE=NAME, where ROLE is one of {', '.join(FIELD_ROLES)}")
    return role, name


def _parse_size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def recording_parser(name: str, summary: str, folder: str) -> argparse.ArgumentParser:
    usage = "%(prog)s [OPTIONS] -- COMMAND..."
    parser = argparse.ArgumentParser(f"ranktrace {name}", usage, summary, allow_abbrev=False)
    add = parser.add_argument
    add("-o", "--output", default=folder, metavar="DIR", help="Folder to add to. Default: %(default)s.")
    add("--run-id", metavar="NAME", help="A name that ties together the nodes of one run.")
    add("--role", action="append", default=[], type=parse_role, metavar="ROLE=MARKER", help=ROLE_HELP)
    add("--field", action="append", default=[], type=parse_field, metavar="ROLE=NAME", help=FIELD_HELP)
    add("--tokenizer", type=Path, metavar="PATH", help=TOKENIZER_HELP)
    add("--id-field", metavar="NAME", help="The field that holds each sample's own id.")
    add("--layout", default={}, type=parse_layout, metavar="dp=4,tp=2", help=LAYOUT_HELP)
    add("--max-size", type=_parse_size, metavar="SIZE", help=MAX_SIZE_HELP)
    add("--token-cap", type=_parse_size, metavar="SIZE", help=TOKEN_CAP_HELP)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"ranktrace: {text}", file=sys.stderr, flush=True)


def _process_folders(settings: Settings) -> set[str] | None:
    """None if the filesystem does not answer, which must not keep the job's status from its caller."""
    found: list[set[str]] = []
    listing = threading.Thread(
        target=lambda: found.append(set(glob.glob("*-*/", root_dir=settings.folder))), daemon=True
    )
    listing.start()
    listing.join(_LISTING_SECONDS)
    return found[0] if found else None


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[argparse.Namespace, Settings]:
    options = parser.parse_args(arguments)
    options.command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not options.command:
        parser.error("give the COMMAND to run")
    try:
        max_size, token_cap = size_limits(options.max_size, options.token_cap)
    except ValueError as error:
        parser.error(str(error))
    settings = Settings(
        os.path.abspath(options.output),
        run_id=options.run_id,
        roles=dict(options.role),
        fields=dict(options.field),
        id_field=options.id_field,
        layout=list(options.layout.items()),
        max_size=max_size,
        token_cap=token_cap,
    )
    return options, settings


def record(arguments: Sequence[str], read_tokenizer: Callable[[Path], object] | None = None) -> NoReturn:
    parser = recording_parser("record", SUMMARY, "ranktrace-run")
    options, settings = parse(parser, arguments)
    if options.tokenizer and read_tokenizer is None:
        parser.error("this install has only the recorder: give --tokenizer to `ranktrace check` instead")
    try:
        require_libraries(options.command)
        tokenizer = options.tokenizer and read_tokenizer and read_tokenizer(options.tokenizer)
        earlier = _process_folders(settings)
        status = launch(options.command, settings, tokenizer)
    except LaunchError as error:
        _say(str(error))
        sys.exit(REFUSED)
    if earlier is not None and _process_folders(settings) == earlier:
        _say(_NOTHING_RECORDED)
    else:
        _say(f"recording ended. Next: ranktrace check {shlex.quote(options.output)}")
    if status < 0:
        die_by_signal(-status)
    sys.exit(status)


def main() -> None:
    if sys.argv[1:2] == ["record"]:
        record(sys.argv[2:])
    if sys.argv[1:] == ["--version"]:
        print(f"ranktrace, version {__version__}")
        return
    _say(
        "this install has only `ranktrace record`. For `check` and the other commands, copy the trace folder to a "
        "machine with all of ranktrace, or run `pip install .` at the top of its clone"
    )
    sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else REFUSED)
