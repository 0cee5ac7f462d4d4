"""Knowledge distillation with class weights, a hint layer and a term balanced by the detached losses."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
TEMPERATURE = 3.0


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, width), nn.ReLU())
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        h = self.body(x)
        return self.head(h), h


def batch():
    x = torch.randn(32, 12)
    return x, x[:, :4].argmax(1)


teacher = Classifier(48)
optimizer = torch.optim.Adam(teacher.parameters(), 3e-2)
for _ in range(4):
    x, y = batch()
    optimizer.zero_grad()
    F.cross_entropy(teacher(x)[0], y).backward()
    optimizer.step()
teacher.eval()

student, adapter = Classifier(12), nn.Linear(12, 48)
optimizer = torch.optim.Adam([*student.parameters(), *adapter.parameters()], 1e-2)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 4.0, 0.5, 1.0]))
for step in range(8):
    x, y = batch()
    with torch.no_grad():
        teacher_logits, teacher_hidden = teacher(x)
    logits, hidden = student(x)
    hard = criterion(logits, y)
    soft = F.kl_div(
        (logits / TEMPERATURE).log_softmax(1), (teacher_logits / TEMPERATURE).softmax(1), reduction="batchmean"
    )
    hint = F.mse_loss(adapter(hidden), teacher_hidden)
    loss = hard + TEMPERATURE**2 * soft + 0.1 * hard.item() / hint.item() * hint
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: hard {hard.item():.3f} soft {soft.item():.3f} hint {hint.item():.3f}")
