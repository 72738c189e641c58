"""A guided sampler calls its denoiser twice a step for a and once on a doubled batch for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

batched = sys.argv[1] == "b"


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.label, self.norm = nn.Embedding(5, 16), nn.GroupNorm(4, 16)
        self.first, self.last = nn.Conv2d(2, 16, 3, padding=1), nn.Conv2d(16, 2, 3, padding=1)

    def forward(self, x, sigma, labels):
        hidden = self.first(x / (1 + sigma ** 2) ** 0.5) + self.label(labels)[:, :, None, None]
        return self.last(F.silu(self.norm(hidden)))


torch.manual_seed(0)
model = Denoiser().eval()
labels, blank = torch.tensor([1, 3, 4]), torch.zeros(3, dtype=torch.long)
sigmas = [4.0, 2.5, 1.5, 0.8, 0.3, 0.0]
x = sigmas[0] * torch.randn(3, 2, 8, 8)
with torch.no_grad():
    for sigma, following in zip(sigmas, sigmas[1:]):
        if batched:
            free, guided = model(torch.cat([x, x]), sigma, torch.cat([blank, labels])).chunk(2)
            noise = torch.lerp(free, guided, 7.5)
        else:
            free, guided = model(x, sigma, blank), model(x, sigma, labels)
            noise = free + 7.5 * (guided - free)
        x = x + (following - sigma) * noise + 0.1 * following * torch.randn_like(x)
print(f"mean {x.mean():.6f}, spread {x.std():.6f}")
