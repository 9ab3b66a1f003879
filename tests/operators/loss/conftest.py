from tests.operators.loss.common import forwards, unbuilt  # noqa: F401
