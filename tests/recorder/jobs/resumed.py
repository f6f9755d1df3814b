"""One epoch of 48 samples that may stop, and go on in another process."""

import itertools
from pathlib import Path

import torch
from parts import Learner, Numbered
from torch.utils.data import DataLoader


def _save(how, state, path):
    if how == "torch":
        torch.save(state, path)
    elif how == "safetensors":
        from safetensors.torch import save_file

        save_file({name: torch.as_tensor(value) for name, value in state.items()}, path)
    else:
        import torch.distributed.checkpoint as checkpoint

        done = getattr(checkpoint, how)(state, checkpoint_id=path, no_dist=True)
        if how == "async_save":
            done.result()


def _load(how, state, path):
    if how == "torch":
        return torch.load(path)
    if how == "safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    import torch.distributed.checkpoint as checkpoint

    checkpoint.load(state, checkpoint_id=path, no_dist=True)
    return state


def part(how, number, steps, counts="in all"):
    """Saves after `steps`, and takes one more. With `counts="afresh"`, it saves only its own number of steps."""
    learner = Learner()
    state = {"0.weight": learner.model[0].weight.detach(), "step": 0}
    if number:
        state = _load(how, state, Path(f"state-{number - 1}").absolute())
    start = int(state["step"])
    batches = iter(DataLoader(Numbered(48), 4, sampler=range(4 * start, 48)))
    learner.fit(itertools.islice(batches, steps))
    _save(how, state | {"step": steps + start * (counts == "in all")}, Path(f"state-{number}").absolute())
    learner.fit(itertools.islice(batches, 1))


def adam(resumes):
    learner = Learner()
    learner.optimizer = torch.optim.Adam(learner.model.parameters())
    if resumes:
        learner.optimizer.load_state_dict(torch.load("adam.pt"))
    learner.fit(DataLoader(Numbered(20), 4))
    torch.save(learner.optimizer.state_dict(), "adam.pt")
