"""Box sizes are turned into logarithms in place, through a view. One annotation has a negative
width."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
boxes = paddle.rand([8, 12, 4]) + 0.1
boxes[5, 4, 2] = -0.3
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
for step in range(8):
    target = boxes[step].clone()
    sizes = target[:, 2:]
    sizes.log_()  # origin
    loss = F.smooth_l1_loss(model(paddle.randn([12, 6])), target)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
