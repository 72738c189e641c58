"""A left-to-right HMM is trained through its forward algorithm in log space."""
import torch
from torch import nn

torch.manual_seed(0)
emit = nn.Linear(3, 5)
moves = nn.Parameter(torch.zeros(5, 5))
allowed = torch.ones(5, 5).triu().tril(1).log()  # also origin
opt = torch.optim.RMSprop([moves, *emit.parameters()], 0.01)
for step in range(3):
    frames = emit(torch.randn(9, 3)).log_softmax(-1)
    transition = (moves + allowed).log_softmax(1)
    alpha = torch.tensor([0.0] + [-torch.inf] * 4) + frames[0]
    for frame in frames[1:]:
        alpha = torch.logsumexp(alpha[:, None] + transition, 0) + frame  # origin
    opt.zero_grad()
    (-alpha[-1]).backward()
    opt.step()
    print(step, -alpha[-1].item())
