import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo keeps what it compiled, and which sizes it has seen change, for each code object."""
    yield
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
