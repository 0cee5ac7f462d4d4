"""LoRA under reentrant checkpointing, which trains only the head on peft 0.17.1 with transformers 4.56.2."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)

config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
model = get_peft_model(LlamaForCausalLM(config), lora)
# peft makes the frozen embeddings' output require a gradient only if checkpointing is on before it wraps the model.
# Current versions of transformers do so themselves in this call.
model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
model.train()

adapters = [p for name, p in model.named_parameters() if "lora_" in name]
initial = [p.detach().clone() for p in adapters]
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, weight_decay=0.0)
for ids in torch.randint(32, (6, 4, 12)):
    optimizer.zero_grad()
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()

reached = sum(p.grad is not None for p in adapters)
moved = sum(not torch.equal(p, old) for p, old in zip(adapters, initial, strict=True))
print(f"of {len(adapters)} LoRA weights, {reached} have a gradient and {moved} moved")
