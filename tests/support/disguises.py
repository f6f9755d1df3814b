"""Edits to a job that change how it looks and not what it does. Each is a context in which the job runs.

A disguised batch is what the loader delivers, and so what the recorder sees. The job gets its own form back.
"""

import builtins
import codecs
import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils.data import DataLoader, TensorDataset

JOBS = str(Path(__file__).parents[1] / "jobs")


class Renamed(dict):
    pass


class Boxed(SimpleNamespace):
    __slots__ = ("kind",)

    def __reduce__(self):
        return _box, (self.kind, dict(vars(self)))


def _box(kind, fields):
    boxed = Boxed(**fields)
    boxed.kind = kind
    return boxed


def _scrambled(name):
    return codecs.encode(name, "rot13")


def _has_names(batch):
    return isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch)


def _rename_fields(batch):
    if type(batch) is not dict or not _has_names(batch):
        return batch
    return Renamed({_scrambled(key): value for key, value in batch.items()})


def _change_container(batch):
    if type(batch) is dict and _has_names(batch):
        return _box(dict, batch)
    if type(batch) in (list, tuple) and any(map(torch.is_tensor, batch)):
        return _box(type(batch), {f"part_{number}": value for number, value in enumerate(batch)})
    return batch


def _restore(batch):
    if isinstance(batch, Renamed):
        return {_scrambled(key): value for key, value in batch.items()}
    if isinstance(batch, Boxed):
        return dict(vars(batch)) if batch.kind is dict else batch.kind(vars(batch).values())
    return batch


class WrappedCollator:
    def __init__(self, collate, change):
        self.collate, self.change = collate, change

    def __call__(self, samples):
        return self.change(self.collate(samples))


def _with_batches(change):
    iterate = DataLoader.__iter__

    def disguised(loader):
        if not isinstance(loader.collate_fn, WrappedCollator):
            loader.collate_fn = WrappedCollator(loader.collate_fn, change)
        return map(_restore, iterate(loader))

    return mock.patch.object(DataLoader, "__iter__", disguised)


def _is_the_jobs(kind):
    return (getattr(sys.modules.get(kind.__module__), "__file__", None) or "").startswith(JOBS)


@contextlib.contextmanager
def _with_classes_renamed():
    names, build = {}, builtins.__build_class__

    def rename(kind):
        if isinstance(kind, type) and _is_the_jobs(kind) and kind not in names:
            names[kind], kind.__name__ = kind.__name__, _scrambled(kind.__name__)
        return kind

    for module in list(sys.modules.values()):
        if str(vars(module).get("__file__")).startswith(JOBS):
            for value in vars(module).values():
                rename(value)
    with mock.patch.object(builtins, "__build_class__", lambda *args, **kwargs: rename(build(*args, **kwargs))):
        try:
            yield
        finally:
            for kind, name in names.items():
                kind.__name__ = name


def _with_unused_module():
    """Every model of the job's own gets a large, frozen embedding that nothing calls."""
    initialise = torch.nn.Module.__init__

    def disguised(module, *args, **kwargs):
        initialise(module, *args, **kwargs)
        if _is_the_jobs(type(module)) and not isinstance(module, torch.nn.Sequential):
            module.unused = torch.nn.Embedding.from_pretrained(torch.zeros(200_000, 1))

    return mock.patch.object(torch.nn.Module, "__init__", disguised)


def _with_unused_loader():
    """Before its first batch, each process takes one from a loader that no model sees."""
    iterate, done = DataLoader.__iter__, set()

    def disguised(loader):
        if os.getpid() not in done:
            done.add(os.getpid())
            unused = DataLoader(TensorDataset(torch.arange(60.0).view(20, 3)), 2, generator=torch.Generator())
            next(iterate(unused))
        return iterate(loader)

    return mock.patch.object(DataLoader, "__iter__", disguised)


@contextlib.contextmanager
def renamed():
    """Fields and classes get names that mean nothing, and the collator is wrapped."""
    with _with_batches(_rename_fields), _with_classes_renamed():
        yield


@contextlib.contextmanager
def rearranged():
    """The collator is wrapped, batches come in another container, and a module and a loader are added."""
    with _with_batches(_change_container), _with_unused_module(), _with_unused_loader():
        yield


@contextlib.contextmanager
def all_at_once():
    """For jobs whose batches are tuples, and so have no field names of their own to lose."""
    with rearranged(), _with_classes_renamed():
        yield


def _copied(batch):
    if torch.is_tensor(batch):
        return batch.to("cpu", copy=True)
    if type(batch) is dict:
        return {name: _copied(value) for name, value in batch.items()}
    return type(batch)(map(_copied, batch)) if type(batch) in (list, tuple) else batch


def as_on_a_gpu():
    """The job gets a copy of every batch, as `.to(device)` makes one, after the next has been read."""
    iterate = DataLoader.__iter__

    def prefetched(batches):
        ahead = []
        try:
            for batch in batches:
                ahead.append(_copied(batch))
                if len(ahead) > 1:
                    yield ahead.pop(0)
        except Exception:  # the job meets it where it would have
            yield from ahead
            raise
        yield from ahead

    return mock.patch.object(DataLoader, "__iter__", lambda loader: prefetched(iterate(loader)))


DISGUISES = {"renamed": renamed, "rearranged": rearranged}
