"""A home-made optimizer scales each neuron's gradient by its running norm, with no epsilon.
It is used on a low-rank adapter whose second factor starts at zero."""
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class NeuronSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            moves, sizes = [p.grad.clone() for p in group["params"]], []
            for p in group["params"]:
                power = self.state[p].setdefault("power", torch.zeros(len(p), 1))
                power.lerp_(p.grad.square().sum(1, keepdim=True), 0.1)
                sizes.append(power.sqrt())
            torch._foreach_div_(moves, sizes)  # origin
            torch._foreach_add_(group["params"], moves, alpha=-group["lr"])


adapter = nn.Sequential(nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False))
nn.init.zeros_(adapter[1].weight)
opt = NeuronSGD(adapter.parameters(), 0.01)
for step in range(4):
    x = torch.randn(8, 6)
    loss = F.mse_loss(x + adapter(x), x.flip(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
