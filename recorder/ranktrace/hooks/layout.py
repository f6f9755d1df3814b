"""Watches what tells how ranks work together: device meshes and `Join`."""

from types import ModuleType
from typing import Any

from ranktrace.format.events import Mesh
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording


def install_mesh(module: ModuleType) -> None:
    watch(module.DeviceMesh, "__init__", _mesh_made)


def install_join(module: ModuleType) -> None:
    watch(module.Join, "__enter__", _join_entered)
    watch(module.Join, "__exit__", _join_left)


def _mesh_made(recording: Recording, mesh: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is not None or not kwargs.get("_init_backend", True):
        return
    names = getattr(mesh, "mesh_dim_names", None)
    # A slice of a mesh says nothing new.
    is_whole = names and recording.group_rank and mesh.size() == recording.group_rank[1]
    if is_whole and recording.is_new("mesh", *mesh.mesh_dim_names, *mesh.shape):
        recording.event(Mesh(list(mesh.mesh_dim_names), list(mesh.shape), mesh.mesh.flatten().tolist()))


def _join_entered(recording: Recording, join: Any) -> None:
    recording.open_joins += bool(join._enable)


def _join_left(recording: Recording, join: Any, *args: Any, **kwargs: Any) -> None:
    recording.open_joins -= bool(join._enable)
