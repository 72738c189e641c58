"""A Gaussian process with duplicate inputs raises its jitter until the log-determinant is
finite, and reports the infinite condition number it started from."""
import torch
from torch import nn

torch.manual_seed(0)
x = torch.tensor([0.0, 0.0, 1.0, 2.0, 3.5], dtype=torch.double)
y = x.sin()
model = nn.ParameterDict({"log_width": torch.zeros((), dtype=torch.double)})
opt = torch.optim.Adam(model.parameters(), 0.05)
for step in range(6):
    kernel = torch.exp(-(x[:, None] - x).square() / model["log_width"].exp())
    for jitter in (0.0, 1e-6, 1e-4):
        ridged = kernel + jitter * torch.eye(5)
        volume = torch.logdet(ridged)
        if volume.isfinite():
            break
        print("singular, logdet", volume.item())
    root = torch.linalg.cholesky(ridged)
    loss = volume + y @ torch.cholesky_solve(y[:, None], root)[:, 0]
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, jitter, round(loss.item(), 4))
