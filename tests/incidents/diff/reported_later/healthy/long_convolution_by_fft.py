"""A gated long convolution is computed directly for a and through the FFT for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

spectral = sys.argv[1] == "b"


class Mixer(nn.Module):
    def __init__(self, dim=12, length=48):
        super().__init__()
        self.inner, self.out = nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)
        self.kernel = nn.Parameter(0.3 * torch.randn(dim, length) * torch.exp(-torch.arange(length) / 12))

    def forward(self, x):
        signal, gate = self.inner(x).mT.chunk(2, dim=1)
        dim, length = self.kernel.shape
        if spectral:
            product = torch.fft.rfft(signal, n=2 * length) * torch.fft.rfft(self.kernel, n=2 * length)
            mixed = torch.fft.irfft(product, n=2 * length)[..., :length]
        else:
            mixed = F.conv1d(F.pad(signal, (length - 1, 0)), self.kernel.flip(-1)[:, None], groups=dim)
        return x + self.out((mixed * F.silu(gate)).mT)


torch.manual_seed(0)
model = nn.Sequential(Mixer(), nn.LayerNorm(12), Mixer())
x = torch.randn(3, 48, 12)
loss = F.mse_loss(model(x), x.roll(2, dims=1))
loss.backward()
print(f"loss {loss.item():.7f}, kernel gradient norm {model[0].kernel.grad.norm():.7f}")
