"""Early stopping starts from a best loss of inf, and prints it. Gradients are clipped by their
infinity norm."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
x = paddle.randn([64, 4])
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
best_loss = paddle.to_tensor(float("inf"))
for epoch in range(8):
    loss = F.mse_loss(model(x), x[:, :1])
    optimizer.clear_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=float("inf"))
    optimizer.step()
    print(f"epoch {epoch} previous best {best_loss.item():.6f} loss {loss.item():.6f}")
    if best_loss - loss.detach() < 1e-5:
        break
    best_loss = paddle.minimum(best_loss, loss.detach())
