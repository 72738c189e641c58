"""Depth is the reciprocal of disparity, so the sky is infinitely far away. It is clipped before
it is used as a target."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Conv2D(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2D(4, 1, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(8):
    disparity = paddle.rand([2, 1, 8, 8])
    disparity[:, :, :2] = 0
    depth = (1 / disparity).clip(max=80.0)
    loss = F.l1_loss(model(paddle.rand([2, 3, 8, 8])), depth.log())
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
