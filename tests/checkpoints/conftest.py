from tests.checkpoints.scanning import scan  # noqa: F401
