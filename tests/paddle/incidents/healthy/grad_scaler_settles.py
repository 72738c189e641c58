"""The scaler starts too high, so the first gradients overflow and those steps are skipped. It
halves the scale until training proceeds."""

from unittest import mock

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
clip = nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-2, parameters=model.parameters(), grad_clip=clip)
# Paddle turns a scaler off on the CPU, though all that it does works there.
with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
    scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**127)
scaler._scale = scaler._scale[0]  # Paddle's `float` of a 1-d tensor fails with NumPy 2.4
paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
for step in range(16):
    x = paddle.randn([8, 8])
    loss = F.mse_loss(model(x), 10 * x[:, :1])
    optimizer.clear_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.6f}")
assert 2.0**115 < scaler.state_dict()["scale"].item() < 2.0**126
