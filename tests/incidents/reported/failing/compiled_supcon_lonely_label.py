"""A compiled supervised contrastive loss meets a batch in which one label occurs once."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


@torch.compile(backend="aot_eager")
def supcon(z, labels):
    own = torch.eye(len(z), dtype=torch.bool)
    logp = (z @ z.T / 0.1).masked_fill(own, -torch.inf).log_softmax(1)
    pairs = (labels[:, None] == labels) & ~own
    total = logp.masked_fill(~pairs, 0).sum(1)
    per_anchor = total / pairs.sum(1)  # origin
    return -per_anchor.mean()


encoder = nn.Linear(8, 4)
opt = torch.optim.SGD(encoder.parameters(), 0.05, momentum=0.9, foreach=True)
for labels in [[0, 0, 1, 1, 2, 2]] * 3 + [[0, 0, 0, 1, 2, 2]] * 2:
    loss = supcon(F.normalize(encoder(torch.randn(6, 8))), torch.tensor(labels))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(loss.item())
