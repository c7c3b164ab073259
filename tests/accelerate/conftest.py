import pytest

from gcnkern._scope import mode


@pytest.fixture(autouse=True)
def watches_smaller_inputs(monkeypatch):
    monkeypatch.setattr(mode, "FEWEST_NUMBERS", 2**15)
