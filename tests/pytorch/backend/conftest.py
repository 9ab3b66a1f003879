import logging

import pytest

from evtc import private
from tests.pytorch.backend.common import QuickInductor


@pytest.fixture(autouse=True)
def reports(caplog):
    """Gives what the backend has said of each graph. A graph that fell back to Inductor fails the test."""
    caplog.set_level(logging.INFO, "evtc")
    yield lambda: [text for text in caplog.messages if text.startswith("fused ")]
    assert not [x.getMessage() for x in caplog.get_records("call") if x.name == "evtc" and x.levelno > logging.INFO]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(private, "inductor", QuickInductor)
