import linecache

import pytest
import torch
from torch import nn


@pytest.fixture
def found(audit):
    """Audits a program, and returns the status, the rule and the text of the line of each step rule's finding."""

    def found(program, **settings):
        findings = [finding for finding in audit(program, **settings).findings if finding.is_of_step_rule]
        lines = [finding.source.rpartition(":") for finding in findings]
        texts = [linecache.getline(file, int(number)).strip() for file, _, number in lines]
        return [(finding.status, finding.op, text) for finding, text in zip(findings, texts, strict=True)]

    return found


@pytest.fixture
def loop():
    """Returns a program that trains these modules on `loss(x)`."""

    def loop(loss, *modules, steps=4, shape=(6, 8)):
        def program():
            optimizer = torch.optim.AdamW(nn.ModuleList(modules).parameters(), 1e-2)
            for _ in range(steps):
                optimizer.zero_grad()
                loss(torch.randn(shape)).backward()
                optimizer.step()

        return program

    return loop


@pytest.fixture
def layers():
    return nn.Linear(8, 8), nn.Linear(8, 3)
