"""Fine-tune a language model on short and long answers with gradient accumulation."""

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

torch.manual_seed(0)
model = Qwen2ForCausalLM(
    Qwen2Config(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for step in range(6):
    for _ in range(4):
        ids = torch.randint(40, (1, int(torch.randint(6, 30, ()))))
        labels = ids.clone()
        labels[:, :4] = -100
        loss = model(input_ids=ids, labels=labels).loss  # fault: token-weights
        (loss / 4).backward()  # fault: token-weights
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
