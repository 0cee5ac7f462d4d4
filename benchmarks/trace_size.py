"""Measures the report of a model with the modules and weights of Llama-2-7B, after a run that fills its trace.

    python -m benchmarks.trace_size

The layers are narrower than the real ones, so that it trains on a CPU. That does not change the size of a sketch.
"""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gradlint
from gradlint.report.formats import json
from gradlint.report.parting.reports import compare_traces
from gradlint.report.trace.records import unpacked

STEPS, EVERY = 300, 50


def main() -> None:
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 32, "vocab_size": 1000}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=32, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with gradlint.watch(every=EVERY, save=False) as watcher:
        for _ in range(STEPS):
            tokens = torch.randint(1000, (2, 8))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    report, steps = watcher.report, unpacked(watcher.report.trace).steps
    first, size = steps[0], len(json.render(report))
    print(f"{len(steps)} steps, with {len(first.places):,} tensors and {len(first.weights)} weights in the first")
    print(f"the report has {size / 1e6:.2f} MB, of which the trace is {len(report.trace) / 1e6:.2f} MB")
    started = time.process_time()
    compare_traces(report, report, ("old", "new"))
    print(f"comparing two of them takes {time.process_time() - started:.1f} s")


if __name__ == "__main__":
    main()
