"""sin(t) / t is guarded with where for t = 0. The forward pass is clean, but the gradient of the
unused branch leaks."""

import paddle
from paddle import nn

paddle.seed(0)
states, elapsed = paddle.randn([8, 16, 3]), paddle.rand([8, 16]) + 0.1
elapsed[4, 9] = 0
model = nn.Linear(3, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step in range(8):
    theta = model(states[step]).squeeze(1) * elapsed[step]
    ratio = paddle.sin(theta) / theta  # origin
    loss = (paddle.where(theta.abs() < 1e-3, 1 - theta * theta / 6, ratio) - 0.8).square().mean()
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
