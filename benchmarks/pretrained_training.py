"""An ordinary training script that knows nothing of gradlint. `audit_pretrained` runs it with and without an audit.

python benchmarks/pretrained_training.py PROGRAM STEPS

Its last line is JSON: a hash of the trained weights, and the processor time of each step.
"""

import hashlib
import json
import sys
import tempfile
import time
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F

TEXT = """A lighthouse keeper wrote down the weather every morning for forty years. When the station was automated, the
notebooks went to a library, where a student found that the fogs had been coming later each decade. She built a small
model of the bay, and then a larger one, and each time the water warmed the fog stayed out at sea a little longer."""


def sentences(count):
    """Returns passages of 40 words, which come to different numbers of tokens."""
    words = TEXT.split() * 2
    return [" ".join(words[start % 60 :][:40]) for start in range(0, 7 * count, 7)]


def loop(model, loss, steps, marks):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    marks.append(time.process_time())
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        marks.append(time.process_time())
    return model


def smollm2_lora(steps, marks):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

    class Mark(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(time.process_time())

        on_train_begin = on_step_end

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM"))
    tokens = AutoTokenizer.from_pretrained(name)(sentences(64), truncation=True, max_length=40)["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=2, learning_rate=2e-4, **quiet
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        Trainer(model, arguments, train_dataset=data, callbacks=[Mark()]).train()
    return model


def t5(steps, marks):
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").train()
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    batch = tokenizer(sentences(2), padding=True, return_tensors="pt")
    return loop(model, lambda: model(**batch, labels=batch["input_ids"].roll(1, 0)[:, :24].clone()).loss, steps, marks)


def whisper(steps, marks):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").train()
    extractor = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")

    def loss():
        audio = extractor(torch.randn(80_000).numpy() / 10, sampling_rate=16_000, return_tensors="pt")
        return model(**audio, labels=torch.randint(50_000, (1, 24))).loss

    return loop(model, loss, steps, marks)


def timm_resnet(steps, marks):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).train()
    return loop(
        model, lambda: F.cross_entropy(model(torch.randn(8, 3, 160, 160)), torch.randint(1000, (8,))), steps, marks
    )


def language_loss(model):
    def loss():
        tokens = torch.randint(4000, (4, 128))
        return model(tokens, labels=tokens, use_cache=False).loss

    return loss


def mixtral(steps, marks):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 4000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, output_router_logits=True)
    model = MixtralForCausalLM(config).train()
    return loop(model, language_loss(model), steps, marks)


def small_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 4000}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).train()


def compiled_dropout(steps, marks):
    model = small_gpt2()
    return loop(model, language_loss(torch.compile(model)), steps, marks)


def ddp(steps, marks):
    model = small_gpt2()
    torch.manual_seed(dist.get_rank())
    return loop(model, language_loss(torch.nn.parallel.DistributedDataParallel(model)), steps, marks)


def fsdp2(steps, marks):
    from torch.distributed.fsdp import fully_shard

    model = small_gpt2()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    torch.manual_seed(dist.get_rank())
    return loop(model, language_loss(model), steps, marks)


PROGRAMS = {f.__name__: f for f in (smollm2_lora, t5, whisper, timm_resnet, mixtral, compiled_dropout, ddp, fsdp2)}
ON_RANKS = ("ddp", "fsdp2")

if __name__ == "__main__":
    program, marks, digest = sys.argv[1], [], hashlib.sha256()
    if program in ON_RANKS:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    for weight in PROGRAMS[program](int(sys.argv[2]), marks).parameters():
        digest.update((weight.to_local() if program == "fsdp2" else weight).detach().numpy().tobytes())
    if program not in ON_RANKS or dist.get_rank() == 0:
        print(json.dumps({"weights": digest.hexdigest(), "steps": [b - a for a, b in pairwise(marks)]}), flush=True)
    if program in ON_RANKS:
        dist.destroy_process_group()
