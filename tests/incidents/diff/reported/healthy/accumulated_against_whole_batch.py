"""Three Adam steps on ragged sequences, as one batch for a and as token-weighted micro-batches of unequal size for b."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(40, 24), nn.LayerNorm(24), nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 40))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
sizes = [8] if sys.argv[1] == "a" else [3, 3, 2]

for step in range(3):
    tokens = torch.randint(0, 40, (8, 13))
    labels = tokens[:, 1:].masked_fill(torch.arange(12) >= torch.randint(2, 13, (8, 1)), -100)
    count = (labels != -100).sum()
    optimizer.zero_grad()
    total = 0.0
    for x, y in zip(tokens[:, :-1].split(sizes), labels.split(sizes)):
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum") / count
        loss.backward()
        total += loss.item()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
print(f"loss {total:.7f}, gradient norm {norm:.7f}")
