import pytest

from gradlint.audit.nan import monitor


@pytest.fixture(params=["host", "accelerator"])
def reading(request, monkeypatch):
    """On an accelerator, the measurements are read some steps late."""
    if request.param == "accelerator":
        monkeypatch.setattr(monitor, "is_free_to_read", lambda tensor: False)
    return request.param
