"""port.py torch|paddle VARIANT: one small language model, trained in either framework."""

import sys

import numpy as np

framework, variant = sys.argv[1:3]
rng = np.random.default_rng(0)
V, D = 200, 32
tokens = rng.integers(0, V, (4, 17))
table = rng.normal(size=(V, D)).astype("float32")
shapes = {"qkv": (3 * D, D), "out": (D, D), "up": (64, D), "down": (D, 64), "head": (V, D)}
weights = {
    name: (rng.normal(size=s) * s[1] ** -0.5).astype("float32") for name, s in shapes.items()
}
temperature = 0.05 if variant == "cold" else 1.0
if framework == "torch":
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Embedding(V, D), nn.LayerNorm(D)
            self.embed.weight.data = torch.from_numpy(table)
            for name, w in weights.items():
                layer = nn.Linear(w.shape[1], w.shape[0])
                layer.weight.data = torch.from_numpy(w)
                nn.init.zeros_(layer.bias)
                setattr(self, name, layer)

        def forward(self, ids):
            x = self.embed(ids)
            q, k, v = self.qkv(self.norm(x)).view(4, 16, 3, 2, 16).permute(2, 0, 3, 1, 4)
            x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x = x + self.down(F.gelu(self.up(x)))
            return (self.head(x) / temperature).log_softmax(-1)

    model, ids = Model(), torch.from_numpy(tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    for _ in range(3):
        loss = -model(ids[:, :-1]).gather(-1, ids[:, 1:, None]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())
else:
    import paddle
    import paddle.nn.functional as F
    from paddle import nn

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.wte, self.ln = (
                nn.Embedding(V, D),
                nn.LayerNorm(D, epsilon=1e-3 if variant == "eps" else 1e-5),
            )
            self.wte.weight.set_value(table)
            self.fc = nn.LayerList(nn.Linear(w.shape[1], w.shape[0]) for w in weights.values())
            for layer, w in zip(self.fc, weights.values(), strict=True):
                layer.weight.set_value(
                    w if variant == "square" and w.shape == (D, D) else w.T.copy()
                )

        def forward(self, ids):
            h = self.wte(ids)
            q, k, v = (
                self.fc[0](self.ln(h))
                .reshape([4, 16, 3, 2, 16])
                .transpose([2, 0, 3, 1, 4])
                .unbind()
            )
            scores = paddle.matmul(q, k, transpose_y=True) / 4
            h = h + self.fc[1]((F.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2))
            h = h + self.fc[3](F.gelu(self.fc[2](h), approximate=variant == "gelu"))
            return F.log_softmax(self.fc[4](h) / temperature)

    net, ids = Net(), paddle.to_tensor(tokens)
    opt = paddle.optimizer.AdamW(
        1e-3, parameters=net.parameters(), weight_decay=0.01 if variant == "decay" else 0.1
    )
    for _ in range(3):
        loss = -paddle.take_along_axis(net(ids[:, :-1]), ids[:, 1:].unsqueeze(-1), -1).mean()
        loss.backward()
        opt.step()
        opt.clear_grad()
        print(loss.item())
