"""Run b loads a tied language model on the meta device and never ties it again, so the two copies train apart."""
import sys
import torch
from torch import nn
import torch.nn.functional as F

fast_load = sys.argv[1] == "b"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(40, 16), nn.Linear(16, 16), nn.Linear(16, 40, bias=False)
        self.head.weight = self.embed.weight  # also origin

    def forward(self, tokens):
        hidden = self.embed(tokens)  # also origin
        hidden = torch.tanh(self.mix(hidden))
        return self.head(hidden)  # also origin


torch.manual_seed(0)
saved = {name: value.clone() for name, value in Model().state_dict().items()}
tokens = torch.randint(0, 40, (8, 13))
if fast_load:
    with torch.device("meta"):
        model = Model()
    model.load_state_dict(saved, assign=True)  # origin
else:
    model = Model()
    model.load_state_dict(saved)  # also origin

optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
losses = []
for step in range(4):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()  # also origin
    optimizer.step()  # also origin
    losses.append(round(loss.item(), 5))
print("losses", losses)
