"""Self-distillation balances the targets of an EMA teacher with Sinkhorn iterations while
the temperature is lowered."""
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.manual_seed(0)
student = nn.Linear(8, 12)
teacher = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.9))
opt = torch.optim.AdamW(student.parameters(), 1e-2)
for temperature in (0.5, 0.2, 0.1, 0.02, 0.02):
    x = 2 * torch.randn(32, 8)
    with torch.no_grad():
        plan = (teacher(x) / temperature).exp()  # origin
        for _ in range(3):
            plan /= plan.sum(0, keepdim=True)
            plan /= plan.sum(1, keepdim=True)
    loss = F.cross_entropy(student(x + 0.1 * torch.randn_like(x)), plan)
    opt.zero_grad()
    loss.backward()
    opt.step()
    teacher.update_parameters(student)
    print(temperature, loss.item())
