"""Run b picks parameters for weight decay by a name that misses its RMS norms; it also uses the fused AdamW."""
import sys
import torch
from torch import nn
import torch.nn.functional as F
from collections import OrderedDict

new_trainer = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(OrderedDict(stem=nn.Linear(10, 32), ln_1=nn.RMSNorm(32, eps=1e-6), act=nn.GELU(),
                                  mix=nn.Linear(32, 32), ln_f=nn.RMSNorm(32, eps=1e-6), head=nn.Linear(32, 4)))
if new_trainer:
    exempt = {n for n, p in model.named_parameters() if "bias" in n or "LayerNorm" in n}  # origin
else:
    exempt = {n for n, p in model.named_parameters() if p.ndim == 1}  # also origin
groups = [{"params": [p for n, p in model.named_parameters() if n not in exempt], "weight_decay": 0.1},  # also origin
          {"params": [p for n, p in model.named_parameters() if n in exempt], "weight_decay": 0.0}]  # also origin
optimizer = torch.optim.AdamW(groups, lr=0.01, fused=new_trainer)  # also origin

x, labels = torch.randn(48, 10), torch.randint(0, 4, (48,))
for step in range(5):
    loss = F.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # also origin
print(f"loss {loss.item():.6f}, mean final gain {model.ln_f.weight.mean():.6f}")
