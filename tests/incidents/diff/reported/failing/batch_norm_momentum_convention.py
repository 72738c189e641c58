"""Run b copies a Keras batch norm momentum into PyTorch, where it means the opposite; it also uses channels_last."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

ported = sys.argv[1] == "b"
keras_momentum = 0.9


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 12, 3, padding=1), nn.Linear(12, 4)
        if ported:
            self.norm = nn.BatchNorm2d(12, eps=1e-3, momentum=keras_momentum)  # origin
        else:
            self.norm = nn.BatchNorm2d(12, eps=1e-3, momentum=0.1)  # also origin

    def forward(self, x):
        x = self.conv(x)
        x = self.norm(x)  # also origin
        return self.head(F.silu(x).mean(dim=(2, 3)))


torch.manual_seed(0)
layout = torch.channels_last if ported else torch.contiguous_format
model = Net().to(memory_format=layout)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
images, labels = 1 + 2 * torch.randn(5, 8, 3, 10, 10), torch.randint(0, 4, (5, 8))
for step in range(4):
    loss = F.cross_entropy(model(images[step].contiguous(memory_format=layout)), labels[step])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
with torch.no_grad():
    validation = F.cross_entropy(model(images[4].contiguous(memory_format=layout)), labels[4])
print(f"training loss {loss.item():.6f}, validation loss {validation:.6f}")
