"""Watches the job's own gathers and broadcasts. The entry is queued before the call, so a hang shows where it is."""

import functools
import inspect
import itertools
import json
import time
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch

from ranktrace.capture.contrast import keep_sent
from ranktrace.capture.numbers import record_gathered, record_reduced
from ranktrace.capture.predictions import record_column, record_values
from ranktrace.capture.resting import rest
from ranktrace.encode.predictions import Values
from ranktrace.format.events import Group
from ranktrace.runtime import stacks, state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import caller, module_of, user_site
from ranktrace.tensors.columns import columns_of, joined_on_device
from ranktrace.tensors.snapshot import Snapshot, dtype_name, is_plain, is_tracing, take

# Values are digested for the first calls of a group and of a line, for all of an evaluation, and now and then after.
FIRST_CALLS, FIRST_CALLS_OF_A_LINE = 64, 4
LATER_INTERVAL = 61
# The job waits for the disk at most this long at a time, and in all this long plus a share of its running time.
WRITE_SECONDS, WRITE_SHARE = 0.5, 0.002
FIRST_FORMS = 3
SLOT_BYTES = 2**15  # a larger slot is digested at once, since a gather has one for every rank

_PLUMBING = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "typing_extensions",
    "warnings",
    "_py_warnings",
)
_USER_LEVEL = "torch.distributed.nn"
_SET_ON_ENTRY = (None, -1, None, None, None, None, False, -1, -1, -1, -1, False)  # the rest of a row that leaves


def install(torch: ModuleType) -> None:
    if not torch.distributed.is_available():
        return
    module = torch.distributed.distributed_c10d
    flat = "all_gather_single" if hasattr(module, "all_gather_single") else "all_gather_into_tensor"
    # For each function: its name in the trace, and its arguments for what is sent and what is received.
    operations = {
        "all_gather": ("all_gather", "tensor", "tensor_list"),
        flat: ("all_gather_flat", "input_tensor", "output_tensor"),
        "gather": ("gather", "tensor", "gather_list"),
        "broadcast": ("broadcast", "tensor", "tensor"),
        "all_gather_object": ("all_gather_object", "obj", None),
        "gather_object": ("gather_object", "obj", None),
        "broadcast_object_list": ("broadcast_object", None, None),
        "all_reduce": ("all_reduce", None, None),
        "reduce": ("reduce", None, None),
        "barrier": ("barrier", None, None),
    }
    for name, operation in operations.items():
        parameters = list(inspect.signature(getattr(module, name)).parameters)
        watch(module, name, functools.partial(_collective, parameters, operation), torch.distributed)
    watch(module, "init_process_group", _group_joined, torch.distributed)
    watch(module, "destroy_process_group", _group_left, torch.distributed)
    watch(torch.distributed.Work, "wait", _waited)


def _group_joined(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None:
        recording.note_group()


def _group_left(recording: Recording, group: Any = None) -> None:
    if group is None or group is torch.distributed.group.WORLD:
        rest(recording)


def _group(recording: Recording, group: Any) -> tuple[int, list[int]]:
    group = group or torch.distributed.group.WORLD
    if (known := recording.objects.get(group)) is None:
        known = recording.objects.set(
            group, (recording.number("group"), torch.distributed.get_process_group_ranks(group))
        )
        recording.event(Group(*known))
    return known


def _is_queued(given: dict[str, Any], is_object: bool) -> bool:
    """Only gloo and MPI hold the caller until its peers have come. A call on objects waits to read their sizes."""
    backend = str(torch.distributed.get_backend(given.get("group")))
    if is_object or backend in ("gloo", "mpi"):
        return False
    # A group may have one backend for the host and another for a device.
    tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
    return not all(tensor.is_cpu for tensor in tensors) if ":" in backend or backend == "undefined" else True


def _as_rows(tensor: torch.Tensor, rows: int = 1) -> Snapshot:
    if not is_plain(tensor):
        return Snapshot((), "")
    tensor = tensor.detach()
    # Reshaping a strided tensor would copy it whole.
    return take(tensor[None] if rows == 1 else tensor.reshape(rows, tensor.numel() // rows), SLOT_BYTES)


def _slots_as_rows(slots: list[torch.Tensor]) -> list[Snapshot]:
    if not all(map(is_plain, slots)):
        return [Snapshot((), "")]
    return [take(rows, SLOT_BYTES) for rows in joined_on_device(slot.detach()[None] for slot in slots)]


def _share_memory(slots: list[torch.Tensor]) -> bool:
    spans = sorted((slot.data_ptr(), slot.nbytes if slot.is_contiguous() else 1) for slot in slots if slot.numel())
    return any(start + size > following for (start, size), (following, _) in zip(spans, spans[1:]))


def _is_deferred() -> bool:
    """Inside torch's coalescing manager a call only queues its work, and returns with the output unfilled."""
    return bool(getattr(torch.distributed.distributed_c10d._world, "pg_coalesce_state", None))


class _Waits:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.forms: dict[str, set[Any]] = defaultdict(set)  # by line


def _write_if_new(recording: Recording, site: str, form: tuple[Any, ...]) -> None:
    """gloo aborts a rank whose tensor is smaller than its peers', and the entry that shows why would die with it."""
    waits = recording.notes(_Waits)
    forms = waits.forms[site]
    if form in forms:
        return
    # A line whose shapes keep changing is waited for only as the run's own length allows.
    grace = WRITE_SECONDS if len(forms) < FIRST_FORMS else 0
    if waits.seconds < grace + WRITE_SHARE * (time.time() - recording.started):
        forms.add(form)
        began = time.monotonic()
        recording.write_now(WRITE_SECONDS)
        waits.seconds += time.monotonic() - began


def _describe(sent: torch.Tensor, received: Any) -> tuple[str, str, str | None, bool]:
    """The columns `shape`, `dtype`, `slots` and `aliased`."""
    slots, aliased = None, False
    if isinstance(received, list) and all(isinstance(slot, torch.Tensor) and is_plain(slot) for slot in received):
        aliased = _share_memory(received)
        if any(slot.shape != sent.shape for slot in received):
            slots = json.dumps([list(slot.shape) for slot in received])
    return str(list(sent.shape)), dtype_name(sent.dtype), slots, aliased


def _root_of(op: str, given: dict[str, Any], ranks: list[int]) -> int:
    if op.startswith(("all_", "barrier")):
        return -1
    root = given.get("src", given.get("dst"))
    return ranks[given.get("group_src") or given.get("group_dst") or 0] if root is None else root


def _is_digested(recording: Recording, group: int, site: str, op: str, sends: bool) -> bool:
    counts = recording.counts
    counts["collectives", group] += sends
    counts["collectives", site, op] += 1
    if recording.latest is not None and not recording.latest.owner.trains and not torch.is_grad_enabled():
        return True
    if counts["collectives", site, op] <= FIRST_CALLS_OF_A_LINE:
        return True
    return counts["collectives", group] <= FIRST_CALLS or counts["collectives", group] % LATER_INTERVAL == 0


def _record_sent(recording: Recording, number: int, sent: Any, is_tensor: bool) -> None:
    if is_tensor:
        record_values(recording, Values("sent", recording.place, number, "", [_as_rows(sent)]))
    may_be_predictions = not is_tensor or (recording.latest is not None and not recording.latest.owner.trains)
    if may_be_predictions and state.thread.scoring is None:
        for column in itertools.islice(columns_of(sent), 4):
            record_column(recording, "sent-rows", recording.place, number, column)


def _collective(
    parameters: list[str], operation: tuple[Any, ...], recording: Recording, /, *args: Any, **kwargs: Any
) -> Watch:
    thread, (op, sends, receives) = state.thread, operation
    if thread.in_collective or thread.wrapper is not None or (op.endswith("reduce") and thread.in_model):
        return
    frame = caller(_PLUMBING)
    module = module_of(frame)
    if (module.startswith(stacks.known.internal_modules) and not module.startswith(_USER_LEVEL)) or is_tracing():
        thread.in_collective = True
        yield
        thread.in_collective = False
        return
    given = dict(zip(parameters, args)) | kwargs
    if not torch.distributed.is_initialized() or type(given.get("group")) is int:  # an int: this rank is no member
        return
    group, ranks = _group(recording, given.get("group"))
    is_queued = _is_queued(given, is_object=op.endswith("object"))
    number, site, place = recording.number("collective"), user_site(frame), recording.place
    sent: Any = given.get(sends or "")
    received, root = given.get(receives or ""), _root_of(op, given, ranks)
    is_tensor = receives is not None and isinstance(sent, torch.Tensor)
    reduced = given.get("tensor") if op.endswith("reduce") else None
    shown = sent if is_tensor else reduced
    form = _describe(shown, received) if isinstance(shown, torch.Tensor) else (None, None, None, False)
    entry = (number, time.time(), "enter", op, group, site, *form, root, recording.step, *place, is_queued)
    recording.put(("collectives", entry))
    if op == "broadcast" and is_tensor and not sent.requires_grad:
        recording.received.set(sent, number)
    if is_tensor and op.startswith("all_gather"):
        keep_sent(recording, sent)
    if reduced is not None:
        record_reduced(recording, number, reduced, given.get("op"))
    elif "gather" in op:
        record_gathered(recording, number, sent)
    digested = _is_digested(recording, group, site, op, sends is not None)
    if digested and sends and (op != "broadcast" or root == torch.distributed.get_rank()):
        _record_sent(recording, number, sent, is_tensor)

    def leave(how: str = "exit") -> None:
        recording.put(("collectives", (number, time.time(), how, *_SET_ON_ENTRY)))
        if how == "error":  # a peer has died, and the launcher is about to kill this rank
            recording.write_now(WRITE_SECONDS)
        elif digested and is_tensor and received is not None and not _is_deferred():
            if isinstance(received, list):
                slots = _slots_as_rows(received)
            else:
                slots = [_as_rows(received, 1 if op == "broadcast" else len(ranks))]
            record_values(recording, Values("received", place, number, "", slots))

    if isinstance(shown, torch.Tensor) and shown.is_cpu:
        _write_if_new(recording, site, (op, *form[:2]))
    thread.in_collective = True
    work, error = yield
    thread.in_collective = False
    if error is None and given.get("async_op") and work is not None and digested and is_tensor:
        recording.objects.set(work, leave)  # until the job waits, the output is unfilled
    else:
        leave("exit" if error is None else "error")


def _waited(recording: Recording, work: Any, *args: Any, **kwargs: Any) -> Watch:
    leave = recording.objects.get(work)
    if leave:
        _, error = yield
        recording.objects.set(work, None)
        leave("exit" if error is None else "error")
