"""Watches the job's own gathers and broadcasts. The entry is queued before the call, so a hang shows where it is."""

import functools
import inspect
import itertools
import json
import time
from types import ModuleType
from typing import Any

import torch

from ranktrace.capture.predictions import record_column, record_values
from ranktrace.runtime import state
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import caller, module_of, user_site
from ranktrace.tensors.columns import columns_of
from ranktrace.tensors.snapshot import Snapshot, dtype_name, is_plain, is_tracing, take

# Values are digested for the first calls of a group and of a line, for all of an evaluation, and now and then after.
FIRST_CALLS = 64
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
# These move parameters, gradients and activations, not samples.
_INTERNAL = ("torch.distributed.", "torch.nn.", "deepspeed.", "fairscale.", "megatron.core.tensor_parallel")
_USER_LEVEL = "torch.distributed.nn"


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
        "barrier": ("barrier", None, None),
    }
    for name, operation in operations.items():
        parameters = list(inspect.signature(getattr(module, name)).parameters)
        watch(module, name, functools.partial(_collective, parameters, *operation), torch.distributed)
    watch(module, "init_process_group", _group_joined, torch.distributed)
    watch(torch.distributed.Work, "wait", _waited)


def _group_joined(recording: Recording, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None:
        recording.note_group()


def _group(recording: Recording, group: Any) -> tuple[int, list[int]]:
    group = group or torch.distributed.group.WORLD
    if (known := recording.objects.get(group)) is None:
        known = recording.objects.set(
            group, (recording.number("group"), torch.distributed.get_process_group_ranks(group))
        )
        recording.event("group", id=known[0], ranks=known[1])
    return known


def _as_rows(tensor: torch.Tensor, rows: int = 1) -> Snapshot:
    if not is_plain(tensor):
        return Snapshot((), "")
    tensor = tensor.detach()
    # Reshaping a strided tensor would copy it whole.
    return take(tensor[None] if rows == 1 else tensor.reshape(rows, tensor.numel() // rows), SLOT_BYTES)


def _share_memory(slots: list[torch.Tensor]) -> bool:
    spans = sorted((slot.data_ptr(), slot.nbytes if slot.is_contiguous() else 1) for slot in slots if slot.numel())
    return any(start + size > following for (start, size), (following, _) in zip(spans, spans[1:]))


def _is_deferred() -> bool:
    """Inside torch's coalescing manager a call only queues its work, and returns with the output unfilled."""
    return bool(getattr(torch.distributed.distributed_c10d._world, "pg_coalesce_state", None))


def _write_if_new(recording: Recording, site: str, form: tuple[Any, ...]) -> None:
    """gloo aborts a rank whose tensor is smaller than its peers', and the entry that shows why would die with it."""
    forms = recording.seen.setdefault(("forms", site), set())
    if form in forms:
        return
    waited = recording.seen.get("seconds waited", 0.0)
    # A line whose shapes keep changing is waited for only as the run's own length allows.
    allowance = WRITE_SECONDS * (len(forms) < FIRST_FORMS) + WRITE_SHARE * (time.time() - recording.started)
    if waited < allowance:
        forms.add(form)
        began = time.monotonic()
        recording.write_now(WRITE_SECONDS)
        recording.seen["seconds waited"] = waited + time.monotonic() - began


def _collective(
    parameters: list[str],
    op: str,
    sends: str | None,
    receives: str | None,
    recording: Recording,
    /,
    *args: Any,
    **kwargs: Any,
) -> Watch:
    thread = state.thread
    if thread.in_collective or thread.wrapper is not None or op == "all_reduce" and thread.in_model:
        return
    frame = caller(_PLUMBING)
    module = module_of(frame)
    if module.startswith(_INTERNAL) and not module.startswith(_USER_LEVEL) or is_tracing():
        thread.in_collective = True
        yield
        thread.in_collective = False
        return
    given = dict(zip(parameters, args)) | kwargs
    if not torch.distributed.is_initialized() or type(given.get("group")) is int:  # an int: this rank is no member
        return
    group, ranks = _group(recording, given.get("group"))
    number, site, place = recording.number("collective"), user_site(frame), recording.place
    sent, received = given.get(sends or ""), given.get(receives or "")
    root = given.get("src", given.get("dst"))
    if root is None and not op.startswith(("all_", "barrier")):
        root = ranks[given.get("group_src") or given.get("group_dst") or 0]
    shape = dtype = slots = None
    aliased = False
    if receives and isinstance(sent, torch.Tensor):
        shape, dtype = str(list(sent.shape)), dtype_name(sent.dtype)
        if isinstance(received, list) and all(isinstance(slot, torch.Tensor) and is_plain(slot) for slot in received):
            aliased = _share_memory(received)
            if any(slot.shape != sent.shape for slot in received):
                slots = json.dumps([list(slot.shape) for slot in received])
    entry = (number, time.time(), "enter", op, group, site, shape, dtype, slots, aliased, -1 if root is None else root)
    recording.put(("collectives", (*entry, recording.step, *place)))

    counts = recording.counts
    counts["collectives", group] += sends is not None
    counts["collectives", site, op] += 1
    evaluating = recording.latest is not None and not recording.latest.owner.trains and not torch.is_grad_enabled()
    in_group = counts["collectives", group]
    digested = (
        evaluating or in_group <= FIRST_CALLS or counts["collectives", site, op] <= 4 or in_group % LATER_INTERVAL == 0
    )
    if digested and sends and (op != "broadcast" or root == torch.distributed.get_rank()):
        if shape:
            record_values(recording, "sent", place, number, "", [_as_rows(sent)])
        if thread.scoring is None and (not shape or recording.latest is not None and not recording.latest.owner.trains):
            for column in itertools.islice(columns_of(sent), 4):
                record_column(recording, "sent-rows", place, number, column)

    def leave(how: str = "exit") -> None:
        recording.put(
            ("collectives", (number, time.time(), how, None, -1, None, None, None, None, False, -1, -1, -1, -1))
        )
        if how == "error":  # a peer has died, and the launcher is about to kill this rank
            recording.write_now(WRITE_SECONDS)
        if how == "exit" and digested and shape and received is not None and not _is_deferred():
            slots = (
                [_as_rows(slot) for slot in received]
                if isinstance(received, list)
                else [_as_rows(received, 1 if op == "broadcast" else len(ranks))]
            )
            record_values(recording, "received", place, number, "", slots)

    if isinstance(sent, torch.Tensor) and shape and sent.is_cpu:
        _write_if_new(recording, site, (op, shape, dtype))
    thread.in_collective = True
    work, error = yield
    thread.in_collective = False
    if error is not None or not given.get("async_op") or work is None:
        leave("exit" if error is None else "error")
    elif digested and shape:
        # Until the job waits, the output is unfilled.
        recording.objects.set(work, leave)
    else:
        leave()


def _waited(recording: Recording, work: Any, *args: Any, **kwargs: Any) -> Watch:
    leave = recording.objects.get(work)
    if leave:
        _, error = yield
        recording.objects.set(work, None)
        leave("exit" if error is None else "error")
