"""The Trainer accumulates over texts of very uneven length, which is a mean of means before transformers 4.46."""

import argparse
import tempfile

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

BATCH, STEPS = 4, 6


def collate(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def train(accumulate):
    """Return the change in the weights, which in exact arithmetic should not depend on `accumulate`."""
    torch.manual_seed(0)
    texts = [{"input_ids": torch.randint(1, 32, (length,))} for length in (3, 48, 6, 30) * STEPS]
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
    )
    model = LlamaForCausalLM(config)
    initial = nn.utils.parameters_to_vector(model.parameters()).detach()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH // accumulate,
            gradient_accumulation_steps=accumulate,
            max_steps=STEPS,
            optim="sgd",
            learning_rate=0.1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        Trainer(model, arguments, data_collator=collate, train_dataset=texts).train()
    return nn.utils.parameters_to_vector(model.parameters()).detach() - initial


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--compare", action="store_true", help="train again without accumulation, and compare the weights")
compare = parser.parse_args().compare
accumulated = train(accumulate=BATCH)
if compare:
    whole = train(accumulate=1)
    print(f"the update differs from that of whole batches by {(accumulated - whole).norm() / whole.norm():.4%}")
