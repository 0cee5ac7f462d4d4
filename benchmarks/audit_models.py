"""The models that the audit's benchmarks train: real architectures, with random weights and small inputs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]
PRECISIONS = ("float32", "bfloat16", "autocast")


class ResNet(nn.Module):
    def __init__(self) -> None:
        from torchvision.models import resnet18

        super().__init__()
        self.net = resnet18(num_classes=10)

    def forward(self, images: Tensor, labels: Tensor) -> Batch:
        return {"loss": F.cross_entropy(self.net(images.to(self.net.fc.weight.dtype)), labels)}


class Detector(nn.Module):
    def __init__(self) -> None:
        from torchvision.models.detection import FasterRCNN
        from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

        super().__init__()
        backbone = resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )
        self.net = FasterRCNN(backbone, num_classes=5, min_size=96, max_size=96, box_batch_size_per_image=32)

    def forward(self, images: Tensor, boxes: Tensor, labels: Tensor) -> Batch:
        targets = [{"boxes": b, "labels": label} for b, label in zip(boxes, labels, strict=True)]
        return {"loss": sum(self.net(list(images), targets).values())}

    def bfloat16(self) -> Detector:
        """Only the backbone, since torchvision's nms and roi_align have no bfloat16 kernels."""
        backbone = self.net.backbone.bfloat16()
        backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        backbone.register_forward_hook(lambda _, inputs, maps: {name: map.float() for name, map in maps.items()})
        return self


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(2000, 256), nn.Linear(256, 2000)
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Batch:
        logits = self.head(self.lstm(self.embed(input_ids))[0])
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def _gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 2000}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 688, "vocab_size": 2000}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))


def _pictures() -> Batch:
    return {"images": torch.randn(8, 3, 64, 64), "labels": torch.randint(10, (8,))}


def _scenes() -> Batch:
    corners = torch.rand(2, 3, 2) * 40
    boxes = torch.cat([corners, corners + 20 + torch.rand(2, 3, 2) * 30], -1)
    return {"images": torch.rand(2, 3, 96, 96), "boxes": boxes, "labels": torch.randint(1, 5, (2, 3))}


def _text() -> Batch:
    tokens = torch.randint(2000, (8, 128))
    return {"input_ids": tokens, "labels": tokens}


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Batch]]] = {
    "resnet18": (ResNet, _pictures),
    "faster_rcnn": (Detector, _scenes),
    "gpt2": (_gpt2, _text),
    "llama": (_llama, _text),
    "lstm": (Lstm, _text),
}


def build(name: str, precision: str) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    make, draw = MODELS[name]
    return (make().bfloat16() if precision == "bfloat16" else make()).train(), draw()


def stepper(model: nn.Module, batch: Batch, precision: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()

    return step


def plain_loop(model: nn.Module, batch: Batch, precision: str, steps: int) -> None:
    step = stepper(model, batch, precision)
    for _ in range(steps):
        step()


def trainer_loop(model: nn.Module, batch: Batch, precision: str, steps: int) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    size = len(batch["labels"])
    data: Any = [{name: tensor[index] for name, tensor in batch.items()} for index in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(
            **quiet,
            output_dir=folder,
            max_steps=steps,
            per_device_train_batch_size=size,
            learning_rate=1e-4,
            bf16=precision == "autocast",
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


LOOPS = {"plain": plain_loop, "trainer": trainer_loop}
