"""Run b's table-driven DDIM sampler ends at a signal level of one where the reference ends at the schedule's first level."""
import sys
import torch
from torch import nn

tabled = sys.argv[1] == "b"
torch.manual_seed(0)
denoiser = nn.Sequential(nn.Linear(17, 48), nn.SiLU(), nn.Linear(48, 16)).eval()
levels = (1 - torch.linspace(0.004, 0.05, 60)).cumprod(dim=0)
timesteps = [51, 41, 31, 21, 11, 1]
if tabled:
    following = torch.cat([levels[timesteps[1:]], torch.ones(1)])  # origin

x = torch.randn(4, 16)
with torch.no_grad():
    for index, t in enumerate(timesteps):
        noise = denoiser(torch.cat([x, torch.full((4, 1), t / 60)], dim=1))
        now = levels[t]
        if tabled:
            keep = (following[index] / now).sqrt()  # also origin
            x = keep * x + ((1 - following[index]).sqrt() - keep * (1 - now).sqrt()) * noise  # also origin
        else:
            then = levels[t - 10] if t >= 10 else levels[0]  # also origin
            clean = (x - (1 - now).sqrt() * noise) / now.sqrt()
            x = then.sqrt() * clean + (1 - then).sqrt() * noise  # also origin
print("sample", [round(v, 5) for v in x[0, :4].tolist()])
