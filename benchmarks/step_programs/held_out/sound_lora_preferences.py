"""Fit LoRA adapters to preference pairs, with the adapters switched off as the reference."""

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
base = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=48, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
    )
)
base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
model = get_peft_model(
    base, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
)
model.train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3)


def margin(ids, mask):
    logits = model(input_ids=ids, attention_mask=mask).logits[:, 2:-1]
    token = -F.cross_entropy(logits.transpose(1, 2), ids[:, 3:], reduction="none")
    chosen, rejected = (token * mask[:, 3:]).sum(1).chunk(2)
    return chosen - rejected


for step in range(8):
    ids = torch.cat([torch.randint(3, 48, (3, 3)).repeat(2, 1), torch.randint(3, 48, (6, 8))], 1)
    mask = (torch.arange(11) < torch.randint(5, 12, (6, 1))).long()
    with torch.no_grad(), model.disable_adapter():
        reference = margin(ids, mask)
    loss = -F.logsigmoid(0.1 * (margin(ids, mask) - reference)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
