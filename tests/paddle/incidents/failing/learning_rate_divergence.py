"""Warm-up raises the learning rate past what the problem can take. The loss falls, then grows
until it leaves the range of float32."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
x = paddle.randn([256, 8]) * 3
y = x @ paddle.randn([8, 1]) + 0.1 * paddle.randn([256, 1])
model = nn.Linear(8, 1)
schedule = paddle.optimizer.lr.LinearLR(0.16, total_steps=120, start_factor=0.05)
optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
for step in range(260):
    loss = F.mse_loss(model(x), y)  # origin
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
    schedule.step()
