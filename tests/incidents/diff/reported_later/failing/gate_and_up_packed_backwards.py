"""Run b converts a checkpoint to a packed feed-forward layer and stacks the two matrices in the wrong order."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

converted = sys.argv[1] == "b"


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(i, o, bias=False) for i, o in ((24, 56), (24, 56), (56, 24)))

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))  # also origin


class Packed(nn.Module):
    def __init__(self, old):
        super().__init__()
        self.gate_up = nn.Parameter(torch.cat([old["up.weight"], old["gate.weight"]]))  # origin
        self.down = nn.Parameter(old["down.weight"])

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, dim=-1)  # also origin
        return x + F.linear(F.silu(gate) * up, self.down)  # also origin


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 24), Separate(), nn.RMSNorm(24), Separate(), nn.Linear(24, 50))
tokens = torch.randint(0, 50, (2, 12))
if converted:
    for index in (1, 3):
        model[index] = Packed(model[index].state_dict())
with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16, enabled=converted):
    logits = model(tokens)
print("last logits", [round(v, 4) for v in logits[0, -1, :6].tolist()])
