"""Run b moves attention to the fused kernel, which knows nothing of the model's tanh cap on the scores."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

fused = sys.argv[1] == "b"


class Layer(nn.Module):
    def __init__(self, cap=10.0):
        super().__init__()
        self.cap, self.norm = cap, nn.RMSNorm(32)
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32, bias=False)
        self.gate, self.up, self.down = (nn.Linear(i, o, bias=False) for i, o in ((32, 64), (32, 64), (64, 32)))
        nn.init.normal_(self.qkv.weight, std=0.35)

    def forward(self, x, future):
        if fused:
            gate, up = F.linear(x, torch.cat([self.gate.weight, self.up.weight])).chunk(2, dim=-1)
        else:
            gate, up = self.gate(x), self.up(x)
        x = x + self.down(F.gelu(gate) * up)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # origin
        else:
            scores = self.cap * torch.tanh(q @ k.mT / 4 / self.cap)  # also origin
            mixed = (scores + future).softmax(dim=-1) @ v  # also origin
        return x + self.out(mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
embed, layers, head = nn.Embedding(70, 32), nn.ModuleList([Layer(), Layer()]), nn.Linear(32, 70)
tokens = torch.randint(0, 70, (3, 17))
future = torch.full((16, 16), -torch.inf).triu(1)
with torch.no_grad():
    hidden = embed(tokens[:, :-1])
    for layer in layers:
        hidden = layer(hidden, future)
    print(f"loss {F.cross_entropy(head(hidden).mT, tokens[:, 1:]):.6f}")
