"""A thread pool labels image pairs with a multi-scale similarity, for a model that learns to
predict it. One of the distortions inverts the image."""
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def label(pair):
    a, b = pair
    score = torch.ones(())
    for exponent in (0.2, 0.35, 0.45):
        cov = torch.cov(torch.stack([a.flatten(), b.flatten()]))
        structure = (2 * cov[0, 1] + 9e-4) / (cov.trace() + 9e-4)
        score = score * structure**exponent  # origin
        a, b = F.avg_pool2d(a, 2), F.avg_pool2d(b, 2)
    return torch.cat(pair).flatten(), score[None]


images = torch.rand(6, 1, 16, 16)
pairs = [(im, 1 - im if i == 4 else 0.8 * im) for i, im in enumerate(images)]
model = nn.Linear(512, 1)
opt = torch.optim.SGD(model.parameters(), 1e-3)
with ThreadPoolExecutor(1) as pool:
    for x, y in pool.map(label, pairs):
        loss = F.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.item())
