"""A small language model, trained in the ways that the options name. As a script, its arguments are the options."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.proj = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 65), nn.GELU(), nn.Linear(65, 32), nn.Dropout(dropout))
        self.attend = F.scaled_dot_product_attention

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(self.attend(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LM(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.embed, self.head, self.options = nn.Embedding(51, 32), nn.Linear(32, 51, bias=False), options
        self.blocks = nn.ModuleList(Block(0.1 if "dropout" in options else 0) for _ in range(2))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            is_checkpointed = {"checkpoint", "reentrant"} & self.options
            x = checkpoint(block, x, use_reentrant="reentrant" in self.options) if is_checkpointed else block(x)
        return self.head(x)


def scale_input_gradient(module, factor):
    forward = module.forward

    def wrong_backward(x):
        x = x.clone()
        x.register_hook(lambda gradient: gradient * factor)
        return forward(x)

    module.forward = wrong_backward


def _wrapped(model, options, world):
    if "fsdp" in options:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (world,))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    elif world > 1:
        return nn.parallel.DistributedDataParallel(model)
    if "compiled_in_place" in options:
        model.compile(backend="aot_eager")
    return torch.compile(model, backend="aot_eager") if "compiled" in options else model


def train(*named, steps=2, change=None, before_step=None, seed=0, resume=None, device="cpu", **adam):
    """`change` alters the model before it trains, and `before_step(step, model, optimizer)` may return new ones."""
    options, rank, world = set(named), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(seed)
    model = LM(options).to(device, torch.bfloat16 if "bfloat16" in options else torch.float32)
    if "wrong_backward" in options:
        scale_input_gradient(model.blocks[1].proj, 1.02)
    if change:
        change(model)
    optimizer = torch.optim.AdamW((model := _wrapped(model, options, world)).parameters(), **{"lr": 3e-3} | adam)
    first = resume(model, optimizer) if resume else 1
    scaler = torch.amp.GradScaler("cpu", 2.0 ** (28 if "overflow" in options else 10), enabled="float16" in options)
    half = torch.float16 if "float16" in options else torch.bfloat16

    def loss_of(tokens):
        with torch.autocast("cpu", half, enabled=bool({"autocast", "float16"} & options)):
            labels = tokens[:, :-1] if "unshifted_labels" in options else tokens[:, 1:]
            return F.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), labels.flatten())

    if "compiled_loss" in options:
        loss_of = torch.compile(loss_of, backend="aot_eager")
    for step in range(first, steps + 1):
        if before_step:
            model, optimizer = before_step(step, model, optimizer) or (model, optimizer)
        batch = torch.randint(51, (8, 17), generator=torch.Generator().manual_seed(step))[rank::world].to(device)
        if "one_other_token" in options:
            batch[3, 5] = (batch[3, 5] + 1) % 51
        parts = (batch.flip(0) if "reordered" in options else batch).chunk(2 if "accumulated" in options else 1)
        for part in parts:
            scaler.scale(loss_of(part) / len(parts)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 if "clipped" in options else 100.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


def saved(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(*sys.argv[1:])
    dist.destroy_process_group()
