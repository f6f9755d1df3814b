"""What a bundle keeps of each event. A key that is not listed here is left out."""

from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from ranktrace_analyzer.bundling.tokens import public_tokenizer
from ranktrace_analyzer.reading.processes import Event

SMALL_INTEGER = 100_000

# Gives each distinct value of some kind a number: 1 for the first, and so on.
Numbering = Callable[[str, Any], int]

KEPT_KEYS = {
    "process": "format recorder restart rank world in_group child layout id_field missing_hooks versions",
    "pass": "id loader site step phase tokenizer length roots view source stream batch_size drop_last workers skipped "
    "asked feeds",
    "pass-end": "id batches",
    "structure": "id containers fields streams class_label",
    "model": "id kind inner embeddings synced replicas peers encoder_decoder causal start stop",
    "loss": "given_to pass_id batch size relations ignore reduced classes model",
    "tokenizer": "",
    "random": "pass_id worker",
    "filter": "root before after removed library site",
    "mesh": "names shape ranks",
    "group": "id ranks",
    "result": "id how site place",
    "metric": "kind pass_id rows",
    "checkpoint": "step place loader",
    "restore": "step place loader only_weights",
    "failure": "how step place type signs index misuse samples worker",
    "stall": "seconds",
    "gap": "where cause",
    "token-cap": "bytes",
    "end": "",
}


def _keep(event: Event, keys: str) -> Event:
    return {key: event[key] for key in keys.split() if key in event}


def _locals(summaries: dict[str, Event]) -> dict[str, Event]:
    public = {}
    for name, summary in summaries.items():
        if name.isidentifier():  # an object's attributes may be named by data
            own = public[name] = _keep(summary, "type length sampler roles")
            if "value" in summary and abs(summary["value"]) < SMALL_INTEGER:
                own["value"] = summary["value"]
            if "attributes" in summary:
                own["attributes"] = _locals(summary["attributes"])
    return public


def _frame(frame: Event) -> Event:
    public = _keep(frame, "line function library") | {"file": PureWindowsPath(frame["file"]).name}
    return public | ({"locals": _locals(frame["locals"])} if "locals" in frame else {})


def _layer(layer: Event, number: Numbering) -> Event:
    settings = dict(layer["settings"])
    if abs(settings.get("seed", 0)) >= SMALL_INTEGER:
        settings["seed"] = number("digest", settings["seed"])
    return _keep(layer, "kind bases package") | {"settings": settings}


def _result_name(event: Event, number: Numbering) -> str:
    name = event.get("name") or ""
    if event["how"] == "saved":
        return f"saved file {number('file name', name)}"
    return name if event["how"] != "named" or name.isidentifier() else f"result {number('result name', name)}"


def public_event(kind: str, event: Event, number: Numbering) -> Event:
    public = _keep(event, KEPT_KEYS[kind])
    if "frames" in event:
        public["frames"] = [_frame(frame) for frame in event["frames"]]
    if kind == "tokenizer":
        public |= public_tokenizer(event)
    elif kind == "pass":
        public["chain"] = [_layer(layer, number) for layer in event["chain"]]
    elif kind == "random":
        generators = event["generators"].items()
        public["generators"] = {name: [number("digest", state), moved] for name, (state, moved) in generators}
    elif kind == "result":
        public["name"] = _result_name(event, number)
    elif kind in ("checkpoint", "restore"):
        public["file"] = event["file"] and number("digest", event["file"])
    return public
