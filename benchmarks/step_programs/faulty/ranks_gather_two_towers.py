"""A CLIP loss scores local rows against gathered features, which pass no gradient back to the rank that made them."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def gather_features(features):
    everyone = features.new_empty(dist.get_world_size() * len(features), features.shape[1])
    dist.all_gather_into_tensor(everyone, features.detach())  # fault: gather-backward
    return everyone


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(12, 8), nn.Linear(12, 8)

    def forward(self, images, texts):
        return F.normalize(self.image(images), dim=1), F.normalize(self.text(texts), dim=1)


def clip_loss(images, texts):
    labels = torch.arange(len(images)) + dist.get_rank() * len(images)
    per_image = 5 * images @ gather_features(texts).T  # fault: gather-backward
    per_text = 5 * texts @ gather_features(images).T  # fault: gather-backward
    return (F.cross_entropy(per_image, labels) + F.cross_entropy(per_text, labels)) / 2


def main():
    torch.manual_seed(dist.get_rank())
    model = DDP(TwoTowers())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for images in torch.randn(6, 8, 12):
        loss = clip_loss(*model(images, images.flip(1) + 0.1 * torch.randn_like(images)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {dist.get_rank()}: loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
