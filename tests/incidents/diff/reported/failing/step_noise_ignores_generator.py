"""Run b's diffusion sampler, in bf16, draws each step's noise from the global generator instead of the one it is given."""
import sys
import torch
from torch import nn

rewritten = sys.argv[1] == "b"
torch.manual_seed(0)
denoiser = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.SiLU(), nn.Conv2d(12, 3, 3, padding=1))


def advance(x, velocity, level, next_level, generator):
    clean = x - level * velocity
    if rewritten:
        noise = torch.randn_like(x)  # origin
    else:
        noise = torch.randn(x.shape, generator=generator)  # also origin
    return (1 - next_level) * clean + next_level * noise  # also origin


generator = torch.Generator().manual_seed(11)
x = torch.randn(2, 3, 8, 8, generator=generator)
levels = [1.0, 0.75, 0.5, 0.25, 0.0]
with torch.no_grad():
    for level, next_level in zip(levels, levels[1:]):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=rewritten):
            velocity = denoiser(x)
        x = advance(x, velocity.float(), level, next_level, generator)
print("first pixels", [round(v, 4) for v in x[0, 0, 0, :4].tolist()])
