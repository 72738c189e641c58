"""Run b casts the whole model to bf16, rotary frequencies included, where a casts only the layers; far positions dephase."""
import sys
import torch
from torch import nn
import torch.nn.functional as F


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        nn.init.normal_(self.qkv.weight, std=0.3)
        self.register_buffer("frequencies", 10000 ** -(torch.arange(16) / 16))

    def forward(self, x, positions):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        angles = positions[:, None].float() * self.frequencies.float()  # also origin
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)  # also origin

        def rotate(t):
            low, high = t.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        return self.out(F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True))


torch.manual_seed(0)
model = Attention()
if sys.argv[1] == "b":
    model.to(torch.bfloat16)  # origin
else:
    for layer in model.children():
        layer.to(torch.bfloat16)  # also origin

x = torch.randn(2, 64, 32).bfloat16()
with torch.no_grad():
    output = model(x, torch.arange(64) * 128)
print("last outputs", [round(v, 4) for v in output[0, -1, :4].tolist()])
