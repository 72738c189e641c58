"""One rank reads a corrupt batch. All ranks learn which it was, and skip that step together.

torchrun --standalone --nproc-per-node 3 examples/spoiled_gradient.py
"""

import torch
import torch.distributed as dist

from finitely.torch import BucketCheck


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    check = BucketCheck(model)

    for step in range(6):
        batch = torch.randn(8, 4)
        if (step, dist.get_rank()) == (3, 1):
            batch[5, 2] = float("nan")
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        if not (spoiled := check.spoiled):
            optimizer.step()
        elif dist.get_rank() == 0:
            print(f"step {step} skipped: {spoiled}")
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
