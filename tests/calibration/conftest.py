from tests.models.conftest import device  # noqa: F401
