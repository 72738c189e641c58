"""Every image is rescaled by its own range as the data loader fetches it, and one image is
blank."""

import paddle
import paddle.nn.functional as F
from paddle import nn

paddle.seed(0)
images = paddle.rand([64, 1, 8, 8]) * 255
images[42] = 0


class Rescaled(paddle.io.Dataset):
    def __len__(self):
        return len(images)

    def __getitem__(self, index):
        image = images[index]
        return (image - image.min()) / (image.max() - image.min()), index % 3  # origin


model = nn.Sequential(nn.Conv2D(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
for step, (batch, target) in enumerate(paddle.io.DataLoader(Rescaled(), batch_size=8)):
    loss = F.cross_entropy(model(batch), target)
    optimizer.clear_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
