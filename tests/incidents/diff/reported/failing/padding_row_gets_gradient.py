"""Run b looks embeddings up by plain indexing in bf16, so the padding row is trained although it should stay zero."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

ported = sys.argv[1] == "b"


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.cat([torch.zeros(1, 16), torch.randn(49, 16)]))
        self.conv, self.head = nn.Conv1d(16, 24, 3, padding=1), nn.Linear(24, 2)

    def forward(self, tokens):
        if ported:
            x = self.table[tokens]  # origin
        else:
            x = F.embedding(tokens, self.table, padding_idx=0)  # also origin
        return self.head(torch.tanh(self.conv(x.mT)).mean(dim=-1))


torch.manual_seed(0)
model = TextCNN()
lengths = torch.randint(3, 13, (16, 1))
tokens = torch.randint(1, 50, (16, 14)) * (torch.arange(14) < lengths)
labels = (lengths[:, 0] > 4).long()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(3):
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=ported):
        loss = F.cross_entropy(model(tokens), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.5f}, padding row norm {model.table[0].norm():.5f}")
