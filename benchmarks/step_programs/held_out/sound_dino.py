"""Self-distil a small vision transformer with a centred teacher and a last layer held at first."""

import copy

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn

torch.manual_seed(0)
backbone = VisionTransformer(
    img_size=16, patch_size=4, embed_dim=24, depth=2, num_heads=2, num_classes=0, drop_path_rate=0.1
)
last = nn.Linear(16, 32, bias=False)
student = nn.Sequential(backbone, nn.Linear(24, 16), nn.GELU(), last)
teacher = copy.deepcopy(student).requires_grad_(False).eval()
optimizer = torch.optim.AdamW(student.parameters(), 1e-3)
center = torch.zeros(1, 32)

for step in range(10):
    optimizer.param_groups[0]["lr"] = 1e-3 * min(1, step / 3)
    images = torch.randn(6, 3, 16, 16)
    views = torch.cat([images + 0.2 * torch.randn_like(images), images.flip(-1)])
    taught = teacher(views)
    targets = F.softmax((taught - center) / 0.04, -1).detach().chunk(2)
    guesses = F.log_softmax(student(views) / 0.1, -1).chunk(2)
    loss = 0
    for i in range(2):
        loss += -(targets[i] * guesses[1 - i]).sum(-1).mean() / 2
    optimizer.zero_grad()
    loss.backward()
    for p in student.parameters():
        coefficient = 3.0 / (p.grad.data.norm(2) + 1e-6)
        if coefficient < 1:
            p.grad.data.mul_(coefficient)
    if step < 3:
        last.weight.grad = None
    optimizer.step()
    center = 0.9 * center + 0.1 * taught.mean(0, keepdim=True)
    for s, t in zip(student.parameters(), teacher.parameters(), strict=True):
        t.data.mul_(0.99).add_(0.01 * s.detach().data)
    print(step, loss.item())
