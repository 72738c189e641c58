"""A recommender averages each user's history and adds it to a jagged batch of candidates."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
items, score = nn.Embedding(20, 4), nn.Linear(4, 1)
opt = torch.optim.Adagrad([*items.parameters(), *score.parameters()], 0.05)
for counts in ([2, 3, 1], [4, 1, 1], [3, 0, 2], [1, 2, 2]):
    counts = torch.tensor(counts)
    owner = torch.repeat_interleave(counts)
    history = items(torch.randint(20, (len(owner),)))
    taste = torch.zeros(3, 4).index_add(0, owner, history) / counts[:, None]  # origin
    rows = [items(torch.randint(20, (n,))) + t for n, t in zip((2, 4, 3), taste)]
    candidates = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    logits = score(torch.tanh(candidates)).values()
    loss = F.binary_cross_entropy_with_logits(logits, torch.rand(9, 1).round())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(loss.item())
