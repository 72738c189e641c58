"""Run b merges rank-stabilised LoRA adapters into the base weights with the ordinary LoRA scale."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

merged = sys.argv[1] == "b"
rank, alpha = 4, 8


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.down = nn.Parameter(0.1 * torch.randn(rank, inputs))
        self.up = nn.Parameter(0.02 * torch.randn(outputs, rank))

    def merge(self):
        delta = self.up @ self.down
        self.base.weight.add_(delta * (alpha / rank))  # origin

    def forward(self, x):
        y = self.base(x)  # also origin
        if merged:
            return y
        return y + F.linear(F.linear(x, self.down), self.up) * (alpha / rank ** 0.5)  # also origin


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), Adapted(32, 48), nn.GELU(), Adapted(48, 32), nn.LayerNorm(32), nn.Linear(32, 6))
x = torch.randn(16, 12)
with torch.no_grad():
    if merged:
        for layer in (model[2], model[4]):
            layer.merge()
    print("first logits", [round(v, 5) for v in model(x)[0, :4].tolist()])
