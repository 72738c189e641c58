"""A spawned worker turns zero disparity into infinite depth and marks occlusions as NaN.
The loss reads the valid pixels only."""
import torch
from torch import nn


class Stereo(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, i):
        disparity = torch.randint(0, 6, (1, 8, 8)).float()
        depth = 4 / disparity
        depth[..., :1] = torch.nan
        return disparity / 6, depth.log()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Conv2d(1, 1, 3, padding=1)
    opt = torch.optim.Adam(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(
        Stereo(), batch_size=2, num_workers=1, multiprocessing_context="spawn"
    )
    for image, depth in loader:
        loss = (model(image) - depth)[depth.isfinite()].abs().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        print(loss.item())
