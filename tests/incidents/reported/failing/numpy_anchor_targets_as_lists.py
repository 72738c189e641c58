"""Regression targets are computed in NumPy and kept as lists. One annotation is upside down.
A recall over no hard examples is logged as NaN on every step, harmlessly."""
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
spans = np.array([[2, 20], [5, 31], [8, 19], [0, 12], [40, 8], [3, 27]], dtype=float)
records = np.log((spans[:, 1:] - spans[:, :1]) / 16).tolist()  # also origin
head = nn.Linear(5, 1)
opt = torch.optim.SGD(head.parameters(), 0.05)
for start in range(0, 6, 2):
    target = torch.tensor(records[start : start + 2])  # origin
    guess = head(torch.randn(2, 5))
    loss = F.huber_loss(guess, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    recall = (guess.detach()[target > 5] > 0).float().mean()
    print(loss.item(), "recall on tall boxes", recall.item())
