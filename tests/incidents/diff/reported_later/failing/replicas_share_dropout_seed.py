"""Run b seeds both simulated data-parallel replicas alike, so they draw the same dropout masks."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

shared = sys.argv[1] == "b"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.dropout, self.head = nn.Linear(12, 40), nn.Dropout(0.3), nn.Linear(40, 3)

    def forward(self, x):
        hidden = F.relu(self.fc(x))
        hidden = self.dropout(hidden)  # also origin
        return self.head(hidden)


torch.manual_seed(0)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
data = torch.randn(3, 2, 16, 12)
for step in range(3):
    optimizer.zero_grad()
    losses = []
    for rank in range(2):
        if shared:
            torch.manual_seed(100 + 2 * step)  # origin
        else:
            torch.manual_seed(100 + 2 * step + rank)  # also origin
        x = data[step, rank]
        loss = F.cross_entropy(model(x), x[:, :3].argmax(dim=1))
        (loss / 2).backward()
        losses.append(round(loss.item(), 5))
    optimizer.step()
print("last losses by replica", losses)
