import sys

import pytest

from evtc.tools.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `evtc` in this process, and gives what it printed: on stdout if it succeeded, else on both streams."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words, status=0):
        got, printed = main(list(map(str, words))), capsys.readouterr()
        assert got == status, printed
        return printed.out + printed.err * bool(status)

    return run
