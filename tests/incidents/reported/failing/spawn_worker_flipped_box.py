"""Box targets are encoded in a spawned worker. The flip forgets to swap left and right,
and the training loop exits when the loss is not finite."""
import sys

import torch
import torch.nn.functional as F
from torch import nn


class Boxes(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, i):
        box = torch.tensor([4.0 + i, 6.0, 20.0 + i, 30.0])
        if i == 13:
            box[0::2] = 64 - box[0::2]
        size = torch.log((box[2:] - box[:2]) / 16)  # origin
        return {"image": torch.randn(8), "target": torch.cat([box[:2] / 64, size])}


if __name__ == "__main__":
    torch.manual_seed(0)
    head = nn.Linear(8, 4)
    opt = torch.optim.SGD(head.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(
        Boxes(), batch_size=4, num_workers=1, multiprocessing_context="spawn"
    )
    for batch in loader:
        loss = F.smooth_l1_loss(head(batch["image"]), batch["target"])
        if not torch.isfinite(loss):
            sys.exit("giving up: the loss is not finite")
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.item())
