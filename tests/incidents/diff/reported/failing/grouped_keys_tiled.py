"""Run b exports grouped-query attention with plain ops in bf16 and tiles the key and value heads in the wrong order."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

exported = sys.argv[1] == "b"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(48)
        self.q, self.kv, self.out = nn.Linear(48, 48), nn.Linear(48, 32), nn.Linear(48, 48)

    def forward(self, x):
        h = self.norm(x)
        q = self.q(h).unflatten(-1, (6, 8)).transpose(1, 2)
        k, v = self.kv(h).unflatten(-1, (4, 8)).transpose(1, 2).chunk(2, dim=1)
        if exported:
            k, v = k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1)  # origin
            scores = q @ k.mT * 8 ** -0.5  # also origin
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = scores.masked_fill(future, float("-inf")).softmax(dim=-1) @ v
        else:
            k, v = k.repeat_interleave(3, dim=1), v.repeat_interleave(3, dim=1)  # also origin
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # also origin
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
model = nn.Sequential(Block(), Block(), Block())
x = torch.randn(2, 10, 48)
with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=exported):
    output = model(x)
print("last outputs", [round(v, 4) for v in output[0, -1, :4].tolist()])
