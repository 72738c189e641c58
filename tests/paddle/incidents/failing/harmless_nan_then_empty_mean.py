"""Every step divides 0 by 0 for unvisited states and safely replaces the result. The real fault
comes later, in a batch with no finished episode."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
visits = paddle.randint(0, 3, [8]).astype("float32")
returns = paddle.randn([8]) * visits
for step in range(8):
    average = returns / visits
    advantage = paddle.where(visits > 0, average, paddle.zeros([8]))
    finished = (paddle.arange(8) < 5 - step).astype("float32")
    baseline = (advantage * finished).sum() / finished.sum()  # origin
    loss = F.mse_loss(model(paddle.randn([8, 4]))[:, 0], advantage - baseline)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
