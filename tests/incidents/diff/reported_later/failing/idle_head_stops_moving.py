"""Two task heads take turns; after an upgrade run b clears gradients to None, so the idle head loses its momentum steps."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

upgraded = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.ModuleDict({"trunk": nn.Sequential(nn.Linear(8, 24), nn.GELU()),
                       "topic": nn.Linear(24, 3), "tone": nn.Linear(24, 3)})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.05)

losses = []
for step in range(8):
    task, first = ("topic", 0) if step % 2 == 0 else ("tone", 3)
    x = torch.randn(32, 8)
    loss = F.cross_entropy(model[task](model["trunk"](x)), x[:, first:first + 3].argmax(dim=1))
    if upgraded:
        optimizer.zero_grad()  # origin
    else:
        optimizer.zero_grad(set_to_none=False)  # also origin
    loss.backward()
    optimizer.step()  # also origin
    losses.append(round(loss.item(), 5))
print("last losses", losses[-3:])
