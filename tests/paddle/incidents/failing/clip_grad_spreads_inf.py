"""A square-root penalty drives a coefficient to exactly 0. Gradient clipping then carries the
damage to the whole network."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
budget = paddle.to_tensor([0.9, 0.01, 0.7], stop_gradient=False)
parameters = [*model.parameters(), budget]
optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
for _ in range(20):
    x = paddle.randn([32, 6])
    penalty = budget.sqrt().sum()  # origin
    loss = F.mse_loss(model(x), x[:, :1]) + 0.1 * penalty
    optimizer.clear_grad()
    budget.clear_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
    optimizer.step()
    budget.set_value((budget - 0.05 * budget.grad).clip(min=0))
