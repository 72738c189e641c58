"""Run b uses a fused head and loss whose backward scales every token by the first token's upstream gradient."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

fused = sys.argv[1] == "b"


class HeadAndLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        log_probs = (hidden @ weight.T).log_softmax(dim=-1)
        ctx.save_for_backward(hidden, weight, log_probs.exp() - F.one_hot(labels, len(weight)))
        return -log_probs.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx, upstream):
        hidden, weight, slope = ctx.saved_tensors
        slope = slope * upstream[0]  # origin
        return slope @ weight, slope.T @ hidden, None


torch.manual_seed(0)
trunk, head = nn.Sequential(nn.Embedding(50, 24), nn.Linear(24, 24), nn.GELU()), nn.Linear(24, 50, bias=False)
tokens, labels = torch.randint(0, 50, (2, 40))
importance = 0.5 + torch.rand(40)
hidden = trunk(tokens)
if fused:
    per_token = HeadAndLoss.apply(hidden, head.weight, labels)  # also origin
else:
    per_token = F.cross_entropy(head(hidden), labels, reduction="none")  # also origin
loss = (per_token * importance).mean()
loss.backward()
print(f"loss {loss.item():.6f}, head gradient norm {head.weight.grad.norm():.6f}")
