"""Private training clips each example's gradient in a loop for a and with vmap for b, then adds the same noise."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

vectorised = sys.argv[1] == "b"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)


def example_loss(weights, x, label):
    return F.cross_entropy(torch.func.functional_call(model, weights, x[None]), label[None])


for step in range(3):
    x, labels = torch.randn(6, 8), torch.randint(0, 3, (6,))
    if vectorised:
        weights = {name: p.detach() for name, p in model.named_parameters()}
        grads = list(torch.func.vmap(torch.func.grad(example_loss), in_dims=(None, 0, 0))(weights, x, labels).values())
    else:
        each = [torch.autograd.grad(F.cross_entropy(model(x[i:i + 1]), labels[i:i + 1]), list(model.parameters()))
                for i in range(6)]
        grads = [torch.stack(parts) for parts in zip(*each)]
    norms = torch.cat([g.flatten(1) for g in grads], dim=1).norm(dim=1)
    factors = (2.0 / norms).clamp(max=1.0)
    for p, g in zip(model.parameters(), grads):
        p.grad = (torch.tensordot(factors, g, dims=1) + 0.1 * torch.randn_like(p)) / 6
    optimizer.step()
print(f"mean example norm {norms.mean():.7f}, weight norm {model[0].weight.norm():.7f}")
