"""Train a speech recogniser with CTC, packed utterances, spectrogram masking and layer drop."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

torch.manual_seed(0)


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(10, 16, 3, stride=2, padding=1)
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.rnn = nn.GRU(16, 12, bidirectional=True)
        self.out = nn.Linear(24, 9)

    def forward(self, mel, frames):
        h = F.gelu(self.front(mel)).permute(2, 0, 1)
        for block in self.blocks:
            if not self.training or torch.rand(()) > 0.3:
                h = h + F.gelu(block(h))
        packed = pack_padded_sequence(h, (frames + 1) // 2, enforce_sorted=False)
        h, lengths = pad_packed_sequence(self.rnn(packed)[0])
        return self.out(h).log_softmax(-1), lengths


def batch():
    mel, frames = torch.randn(4, 10, 36), torch.randint(24, 37, (4,))
    mel *= (torch.arange(36) < frames[:, None])[:, None]
    mel[:, torch.randint(10, (2,))] = 0
    return mel, frames, torch.randint(1, 9, (4, 6)), torch.randint(2, 7, (4,))


model = Recogniser()
optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

for step in range(8):
    batches = [batch(), batch()]
    letters = sum(b[3].sum().item() for b in batches)
    for mel, frames, text, text_lengths in batches:
        log_probs, lengths = model(mel, frames)
        loss = F.ctc_loss(log_probs, text, lengths, text_lengths, reduction="sum", zero_infinity=True)
        loss.backward()
    for p in model.parameters():
        if p.grad is not None:
            p.grad.div_(letters)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, norm.item())
