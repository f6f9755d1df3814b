"""One epoch over 400 rows, in a queue that stops a job after 32 steps. Run it twice in one folder, on two ranks."""

import argparse
import itertools
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS_A_START, SAVE_EVERY = 32, 12
CHECKPOINT = Path("checkpoint.pt")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="skip the batches that came before the checkpoint")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    features = torch.randn(400, 8)
    rows = TensorDataset(features, features @ torch.randn(8, 1))
    loader = DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    done = 0
    if CHECKPOINT.exists():
        state = torch.load(CHECKPOINT)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    # The step goes on from the checkpoint. Unless batches are skipped, the loader starts over.
    batches = itertools.islice(loader, done if args.fixed else 0, None)
    last = min(done + STEPS_A_START, len(loader))
    for step, (inputs, targets) in zip(range(done + 1, last + 1), batches):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, CHECKPOINT)
    print(f"step {step} loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()  # after the model is freed: gloo can deadlock if DDP outlives its group
