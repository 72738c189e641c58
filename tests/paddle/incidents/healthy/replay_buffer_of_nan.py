"""A replay buffer starts as NaN. Only rows already written are ever sampled."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
replay = paddle.full([200, 5], float("nan"))
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
for step in range(8):
    replay[step * 10 : step * 10 + 10] = paddle.randn([10, 5])
    batch = replay[paddle.randint(0, step * 10 + 10, [16])]
    loss = F.mse_loss(model(F.dropout(batch[:, :4], 0.1)), batch[:, 4:])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
