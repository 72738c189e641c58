"""Run b checkpoints its blocks without keeping the random state, so the backward pass sees other dropout masks."""
import sys
import torch
from torch import nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

save_memory = sys.argv[1] == "b"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(24), nn.Linear(24, 64), nn.Linear(64, 24)

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        hidden = F.dropout(hidden, 0.2, self.training)  # also origin
        return x + self.down(hidden)


torch.manual_seed(0)
stem, blocks, head = nn.Linear(10, 24), nn.ModuleList([Block() for _ in range(3)]), nn.Linear(24, 5)
x, labels = torch.randn(32, 10), torch.randint(0, 5, (32,))
hidden = stem(x)
for block in blocks:
    if save_memory:
        hidden = checkpoint(block, hidden, use_reentrant=False, preserve_rng_state=False)  # origin
    else:
        hidden = block(hidden)  # also origin
loss = F.cross_entropy(head(hidden), labels)
loss.backward()
print(f"loss {loss.item():.6f}, gradient", [round(v, 6) for v in blocks[0].up.bias.grad[:3].tolist()])
