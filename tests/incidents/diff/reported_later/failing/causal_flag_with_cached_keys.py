"""A prompt is fed in two chunks; run b trusts is_causal although the cache makes the keys longer than the queries."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

fast = sys.argv[1] == "b"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.cache = None

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        if self.cache is not None:
            k, v = torch.cat([self.cache[0], k], dim=2), torch.cat([self.cache[1], v], dim=2)
        self.cache = k, v
        if fast:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # origin
        else:
            seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])  # also origin
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=seen)  # also origin
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(60, 32), Block(), Block(), nn.Linear(32, 60)).eval()
prompt = torch.randint(0, 60, (2, 14))
with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=fast):
    for chunk in prompt.split([9, 5], dim=1):
        logits = model(chunk)
print("logits", [round(v, 4) for v in logits[0, 0, :5].tolist()])
