"""A gated linear attention block, checkpointed, masks its pairwise decay after the exp.
That works until the chunks grow longer."""
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gate = nn.Linear(8, 24), nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        spent = (-5 * self.gate(x).sigmoid()).cumsum(1)
        decay = torch.exp(spent - spent.mT)  # origin
        return x + (q @ k.mT * decay.tril()) @ v


block = Gated()
opt = torch.optim.AdamW(block.parameters(), 1e-3)
for length in (8, 16, 16, 64, 64):
    x = torch.randn(2, length, 8)
    loss = F.mse_loss(checkpoint(block, x, use_reentrant=False), x.roll(1, 1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(length, loss.item())
