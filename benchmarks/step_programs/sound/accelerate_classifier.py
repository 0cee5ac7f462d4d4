"""Fine-tuning a small BERT under Accelerate, with frozen embeddings, padding, bfloat16 and accumulation."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

set_seed(0)
accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)

mask = torch.arange(10) < torch.randint(3, 11, (48, 1))
ids = torch.randint(1, 40, (48, 10)) * mask
loader = DataLoader(TensorDataset(ids, mask.long(), ids[:, 0] % 2), batch_size=4, shuffle=True)
config = BertConfig(vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
model = BertForSequenceClassification(config)
model.bert.embeddings.requires_grad_(False)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
schedule = get_linear_schedule_with_warmup(optimizer, 2, 6)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

model.train()
for input_ids, attention_mask, labels in loader:
    with accelerator.accumulate(model):
        loss = model(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            accelerator.print(f"loss {loss.item():.3f}")
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
