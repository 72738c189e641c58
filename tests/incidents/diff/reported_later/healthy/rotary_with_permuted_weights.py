"""Rotary attention uses complex pairs for a, and split halves with correctly permuted query and key weights for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

halves = sys.argv[1] == "b"
torch.manual_seed(0)
embed, head = nn.Embedding(50, 32), nn.Linear(32, 50)
query, key, value, out = (nn.Linear(32, 32, bias=False) for _ in range(4))
tokens = torch.randint(0, 50, (2, 15))
angles = torch.outer(torch.arange(14.0), 1000.0 ** -(torch.arange(8) / 8))


def rotate(x):
    if halves:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)
    pairs = torch.view_as_complex(x.unflatten(-1, (8, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


with torch.no_grad():
    if halves:
        for layer in (query, key):
            layer.weight.copy_(layer.weight.view(2, 8, 2, 32).transpose(1, 2).reshape(32, 32))
    x = embed(tokens[:, :-1])
    q, k, v = (layer(x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in (query, key, value))
    mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    logits = head(x + out(mixed.transpose(1, 2).flatten(2)))
print(f"loss {F.cross_entropy(logits.mT, tokens[:, 1:]):.7f}")
