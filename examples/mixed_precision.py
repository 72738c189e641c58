"""A regression that trains in float32, and overflows in float16 until it takes finitely's advice.

finitely run examples/mixed_precision.py --float16
finitely run --headroom --report headroom.json examples/mixed_precision.py
finitely run examples/mixed_precision.py --float16 --advice headroom.json
"""

import argparse
import json
from pathlib import Path

import torch
from torch import nn


class Power(nn.Module):
    def forward(self, x):
        return x * x


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Linear(32, 64)
        self.power = Power()
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 1)

    def forward(self, samples):
        return self.head(self.norm(self.power(self.filters(samples))))


def keep_in_float32(module):
    forward = module.forward

    def in_float32(*inputs):
        with torch.autocast("cpu", enabled=False):
            return forward(*(x.float() for x in inputs))

    module.forward = in_float32


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--float16", action="store_true")
parser.add_argument("--advice", type=Path, help="a report of finitely run --headroom")
options = parser.parse_args()

torch.manual_seed(0)
samples = 300 * torch.randn(256, 32)
levels = samples[:, :1].abs() / 300
model = Meter()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scale = 1.0
if options.advice:
    advice = json.loads(options.advice.read_text())["headroom"]
    scale = advice["loss_scale"]
    for name in advice["keep_in_float32"]:
        keep_in_float32(model.get_submodule(name))
scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=options.float16)

for step in range(40):
    with torch.autocast("cpu", torch.float16, enabled=options.float16):
        loss = nn.functional.mse_loss(model(samples), levels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 10 == 9:
        print(f"step {step}: loss {loss.item():.4f}, scale {scaler.get_scale():g}")
