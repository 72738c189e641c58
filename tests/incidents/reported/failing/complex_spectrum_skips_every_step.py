"""A denoiser is trained on a compressed complex spectrum of zero-padded clips. Steps whose
gradient norm is not finite are caught and skipped."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
window = torch.hann_window(32)
gain = nn.Parameter(torch.ones(17, 1, dtype=torch.cfloat))
opt = torch.optim.Adam([gain], 1e-2)
for step in range(10):
    clean = F.pad(torch.randn(2, 160), (0, 96))
    noisy = clean * (1 + 0.2 * torch.randn_like(clean))
    wanted, heard = (torch.stft(w, 32, window=window, return_complex=True) for w in (clean, noisy))
    power = torch.view_as_real(heard * gain).square().sum(-1)
    loudness = power.pow(0.15)  # origin
    loss = F.l1_loss(loudness, wanted.abs() ** 0.3)
    opt.zero_grad()
    loss.backward()
    try:
        nn.utils.clip_grad_norm_([gain], 5.0, error_if_nonfinite=True)
    except RuntimeError:
        print(step, "skipped", loss.item())
        continue
    opt.step()
