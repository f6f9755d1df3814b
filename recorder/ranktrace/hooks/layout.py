"""Watches what tells how ranks work together: device meshes, pipeline stages and `Join`."""

from types import ModuleType
from typing import Any

import torch

from ranktrace.format.events import Mesh, Team
from ranktrace.runtime.patching import Watch, watch
from ranktrace.runtime.recording import Recording
from ranktrace.runtime.sites import caller

# Other meshes that are made with no backend of their own are slices of a known one, or flatten it.
_MAKERS = ("from_group", "_create_unflatten_mesh")


def install_mesh(module: ModuleType) -> None:
    watch(module.DeviceMesh, "__init__", _mesh_made)


def install_pipeline(module: ModuleType) -> None:
    watch(module._PipelineStageBase, "__init__", _stage_made)


def install_join(module: ModuleType) -> None:
    watch(module.Join, "__enter__", _join_entered)
    watch(module.Join, "__exit__", _join_left)


def record_team(recording: Recording, role: str, group: Any, library: str) -> None:
    if not torch.distributed.is_initialized():
        return
    ranks = torch.distributed.get_process_group_ranks(group or torch.distributed.group.WORLD)
    if recording.is_new("team", role, *ranks):
        recording.event(Team(role, ranks, library))


def _mesh_made(recording: Recording, mesh: Any, /, *args: Any, **kwargs: Any) -> Watch:
    frame = caller()
    is_new = kwargs.get("_init_backend", True) or (frame is not None and frame.f_code.co_name in _MAKERS)
    del frame
    if not is_new or (yield).error is not None or not recording.group_rank:
        return
    names = list(getattr(mesh, "mesh_dim_names", None) or [""] * mesh.ndim)
    if names != [""] and mesh.size() == recording.group_rank[1] and recording.is_new("mesh", *names, *mesh.shape):
        recording.event(Mesh(names, list(mesh.shape), mesh.mesh.flatten().tolist()))


def _stage_made(recording: Recording, stage: Any, /, *args: Any, **kwargs: Any) -> Watch:
    if (yield).error is None and stage.group_size > 1:
        record_team(recording, "stages", stage.group, "torch")


def _join_entered(recording: Recording, join: Any) -> None:
    recording.open_joins += bool(join._enable)


def _join_left(recording: Recording, join: Any, *args: Any, **kwargs: Any) -> None:
    recording.open_joins -= bool(join._enable)
