"""A classifier bans retired classes with a buffer of -inf, which is saved and loaded with its
weights."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 6)
        self.register_buffer("banned", paddle.to_tensor([0, 0, 0, 0, float("-inf"), float("-inf")]))

    def forward(self, x):
        return self.linear(x) + self.banned


paddle.save(Classifier().state_dict(), "weights.pdparams")
model = Classifier()
model.set_state_dict(paddle.load("weights.pdparams"))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(8):
    loss = F.cross_entropy(model(paddle.randn([16, 8])), paddle.randint(0, 4, [16]))
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
