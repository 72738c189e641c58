"""With frozen embeddings, run b's reentrant checkpointing cuts the adapters out of the graph and only the head learns."""
import sys
import torch
from torch import nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

save_memory = sys.argv[1] == "b"


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(24, 24).requires_grad_(False)
        self.down, self.up = nn.Linear(24, 4, bias=False), nn.Linear(4, 24, bias=False)

    def forward(self, x):
        return x + F.gelu(self.base(x) + self.up(self.down(x)))


torch.manual_seed(0)
embed = nn.Embedding(40, 24).requires_grad_(False)
blocks, head = nn.ModuleList([Adapted(), Adapted()]), nn.Linear(24, 4)
optimizer = torch.optim.SGD([p for p in [*blocks.parameters(), *head.parameters()] if p.requires_grad], lr=0.3)
tokens = torch.randint(0, 40, (8, 10))
for step in range(5):
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=save_memory):
        hidden = embed(tokens)
        for block in blocks:
            if save_memory:
                hidden = checkpoint(block, hidden, use_reentrant=True)  # origin
            else:
                hidden = block(hidden)  # also origin
        logits = head(hidden)
    loss = F.cross_entropy(logits.float().mT, tokens % 4)
    optimizer.zero_grad()
    loss.backward()  # also origin
    optimizer.step()
print(f"loss {loss.item():.5f}, adapter norm {blocks[0].up.weight.norm():.5f}")
