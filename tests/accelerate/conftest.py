import pytest

from gcnkern._scope import calls, mode


@pytest.fixture(autouse=True)
def watches_smaller_inputs(monkeypatch):
    monkeypatch.setattr(mode, "FEWEST_NUMBERS", 2**15)
    monkeypatch.setattr(calls, "FEWEST_ACTIVATED", 2**15)
