"""Run b's exported audio front end pads the waveform with zeros where the trained one reflects it."""
import sys
import torch
from torch import nn

exported = sys.argv[1] == "b"
torch.manual_seed(0)
encoder = nn.Sequential(nn.Conv1d(65, 24, 3, padding=1), nn.GELU(), nn.Conv1d(24, 10, 3, padding=1)).eval()
time = torch.arange(1600) / 8000
wave = torch.cos(2 * torch.pi * torch.tensor([[310.0], [740.0]]) * time) + 0.05 * torch.randn(2, 1600)
window = torch.hann_window(128)


def features(wave):
    if exported:
        spectrum = torch.stft(wave, 128, 40, window=window, pad_mode="constant", return_complex=True)  # origin
        power = spectrum.real.square() + spectrum.imag.square()
    else:
        spectrum = torch.stft(wave, 128, 40, window=window, return_complex=True)  # also origin
        power = spectrum.abs().square()
    return (power + 1e-4).log()


with torch.no_grad():
    scores = encoder(features(wave)).log_softmax(dim=1)
print(f"blank score: first frame {scores[:, 0, 0].mean():.5f}, all frames {scores[:, 0].mean():.5f}")
