"""Train an anchor-free detector whose quality branch learns the overlap of its own boxes."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import box_iou, complete_box_iou_loss, sigmoid_focal_loss

torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GroupNorm(4, 16), nn.SiLU(inplace=True))
        self.heads = nn.ModuleList(nn.Conv2d(16, n, 3, padding=1) for n in (1, 4, 1))

    def forward(self, images):
        features = self.body(images)
        return [head(features).flatten(2).transpose(1, 2) for head in self.heads]


model = Detector()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
points = torch.cartesian_prod(torch.arange(2.0, 24, 4), torch.arange(2.0, 24, 4)).flip(1)

for step in range(9):
    corner = torch.randint(10, (4, 2))
    truth = torch.cat([corner, corner + torch.randint(6, 14, (4, 2))], 1)
    images = 0.1 * torch.randn(4, 3, 24, 24)
    positive = torch.zeros(4, 36, dtype=torch.bool)
    if step % 4 != 1:  # Some batches hold only background.
        for i, (x0, y0, x1, y1) in enumerate(truth.tolist()):
            images[i, :, y0:y1, x0:x1] += 1
        positive = ((points >= truth[:, None, :2]) & (points < truth[:, None, 2:])).all(-1)
    score, reach, quality = model(images)
    reach = 4 * reach.exp()
    boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1)[positive]
    wanted = truth[:, None].expand(-1, 36, -1)[positive].float()
    losses = {
        "class": sigmoid_focal_loss(score[..., 0], positive.float(), reduction="sum") / max(1, positive.sum().item())
    }
    if positive.any():
        losses["box"] = complete_box_iou_loss(boxes, wanted, reduction="mean")
        losses["quality"] = F.binary_cross_entropy_with_logits(
            quality[positive][:, 0], box_iou(boxes.detach(), wanted).diag()
        )
    else:
        losses["box"] = reach.sum() * 0
        losses["quality"] = quality.sum() * 0
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()
    print(step, {name: value.item() for name, value in losses.items()})
