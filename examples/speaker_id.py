"""Trains a small speaker classifier, which goes NaN. Run it with `finitely run`.

The network pools each clip into a mean and a standard deviation over time, as x-vector models
do. That is fine until a silent clip turns up.
"""

import torch
from torch import nn

SPEAKERS, BANDS, FRAMES = 8, 16, 64


class Pool(nn.Module):
    def forward(self, frames):
        variance = frames.var(dim=2)
        std = variance.sqrt()
        return torch.cat([frames.mean(dim=2), std], dim=1)


class SpeakerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(BANDS, 32, 3), nn.Tanh(), nn.Conv1d(32, 32, 3))
        self.pool = Pool()
        self.head = nn.Linear(64, SPEAKERS)

    def forward(self, clips):
        return self.head(self.pool(self.frames(clips)))


torch.manual_seed(0)
voices = torch.rand(SPEAKERS, BANDS, 1)
speakers = torch.randint(SPEAKERS, (60, 16))
recordings = voices[speakers] + torch.randn(60, 16, BANDS, FRAMES)
recordings[40, 7] = 0  # someone forgot to unmute

model = SpeakerNet()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(60):
    loss = nn.functional.cross_entropy(model(recordings[step]), speakers[step])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
