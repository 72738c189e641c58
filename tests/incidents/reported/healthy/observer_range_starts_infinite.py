"""Range observers start at +inf and -inf. One belongs to an unused branch and is copied to
the EMA model and saved as it is."""
import copy
import io

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"main": nn.Linear(4, 2), "spare": nn.Linear(4, 2)})


def observe(module, args, out):
    module.low.copy_(torch.minimum(module.low, out.detach().min()))
    module.high.copy_(torch.maximum(module.high, out.detach().max()))


for layer in model.values():
    layer.register_buffer("low", torch.tensor(torch.inf))
    layer.register_buffer("high", torch.tensor(-torch.inf))
    layer.register_forward_hook(observe)
ema = copy.deepcopy(model)
opt = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    opt.zero_grad()
    model["main"](torch.randn(8, 4)).square().mean().backward()
    opt.step()
    with torch.no_grad():
        for old, new in zip(ema.state_dict().values(), model.state_dict().values()):
            old.copy_(0.9 * old + 0.1 * new if old.isfinite().all() else new)
    print({name: (layer.high - layer.low).item() for name, layer in ema.items()})
torch.save(ema.state_dict(), io.BytesIO())
