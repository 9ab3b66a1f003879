from tests.pytorch.conftest import fresh_dynamo  # noqa: F401
