import runpy

import pytest
import torch


@pytest.fixture
def exit_status(tmp_path):
    """Runs a script in this process, so that a fault which a test has planted in torch is there."""

    def run(script):
        path = tmp_path / "script.py"
        path.write_text(script, encoding="utf-8")
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(path), run_name="__main__")
        return ended.value.code

    return run


@pytest.fixture
def spoil(monkeypatch):
    """Passes the gradient of a function of torch.nn.functional through `change`, until the result is called."""

    def plant(name, change):
        real = getattr(torch.nn.functional, name)

        def faulty(*args, **kwargs):
            output = real(*args, **kwargs)
            if output.requires_grad:
                output.register_hook(change)
            return output

        monkeypatch.setattr(torch.nn.functional, name, faulty)
        return lambda: monkeypatch.setattr(torch.nn.functional, name, real)

    return plant
