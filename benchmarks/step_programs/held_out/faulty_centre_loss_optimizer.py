"""Train an embedding in half precision, with a second optimizer for its class centres."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
body, head = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 4)), nn.Linear(4, 5)
centres = nn.Parameter(torch.randn(5, 4))
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], 1e-3)
centre_optimizer = torch.optim.SGD([centres], 0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=1024)

for step in range(6):
    x = torch.randn(20, 10)
    y = x[:, :5].argmax(1)
    optimizer.zero_grad()
    centre_optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        z = body(x)
        loss = F.cross_entropy(head(z), y) + 0.05 * F.mse_loss(z, centres[y])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    centre_optimizer.step()  # fault: unscaling
    scaler.update()
    print(step, loss.item())
