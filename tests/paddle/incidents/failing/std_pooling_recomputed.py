"""Pooling by mean and standard deviation runs under recompute, and one clip is silent, so its
variance over time is 0."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)


class SpeakerNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1D(4, 8, 1), nn.Linear(16, 5)

    def pool(self, h):
        variance = (h - h[..., :1]).square().mean(axis=2)
        spread = paddle.sqrt(variance)  # origin
        return paddle.concat([h.mean(axis=2), spread], axis=1)

    def forward(self, clips):
        recompute = paddle.distributed.fleet.utils.recompute
        return self.head(recompute(self.pool, self.stem(clips), preserve_rng_state=False))


clips, speakers = paddle.randn([7, 6, 4, 16]), paddle.randint(0, 5, [7, 6])
clips[3, 2] = 0
model = SpeakerNet()
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for step in range(7):
    loss = F.cross_entropy(model(clips[step]), speakers[step])
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
