"""A whitening layer adds a ridge to its covariance. Channel dropout ahead of it makes two
eigenvalues equal, although every forward value is fine."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def whiten(h):
    h = h - h.mean(0)
    cov = h.T @ h / len(h) + 1e-3 * torch.eye(h.shape[1])
    values, vectors = torch.linalg.eigh(cov)  # origin
    return h @ vectors @ torch.diag(values.rsqrt()) @ vectors.T


body, head = nn.Linear(8, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(30):
    x = torch.randn(32, 8)
    keep = torch.rand(4) > 0.25
    loss = F.mse_loss(head(whiten(body(x) * keep)), x[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
    if not body.weight.isfinite().all():
        print("diverged")
        break
