"""Four bf16 MLP blocks, whole for a and split over four simulated tensor-parallel ranks for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

ranks = 1 if sys.argv[1] == "a" else 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        h = self.norm(x)
        if ranks == 1:
            return x + self.down(F.gelu(self.up(h)))
        shards = zip(self.up.weight.chunk(ranks), self.up.bias.chunk(ranks), self.down.weight.chunk(ranks, dim=1))
        partial = [F.linear(F.gelu(F.linear(h, up, bias)), down) for up, bias, down in shards]
        return x + (sum(partial[1:], partial[0]) + self.down.bias)


torch.manual_seed(0)
model = nn.Sequential(*[Block() for _ in range(4)], nn.Linear(32, 10)).bfloat16()
x, labels = torch.randn(40, 32).bfloat16(), torch.randint(0, 10, (40,))
loss = F.cross_entropy(model(x).float(), labels)
loss.backward()
print(f"loss {loss.item():.5f}, gradient norm {model[0].up.weight.grad.float().norm():.5f}")
