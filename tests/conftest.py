import os

# Test processes share few cores, and a spinning OpenMP thread would starve its own team.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

import finitely.guarding

HAS_GPU = torch.cuda.is_available()

# Triton chooses between its compiler and its interpreter once, when it is imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    impossible = "interpreter" if HAS_GPU else "gpu"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(impossible)])
    items[:] = [item for item in items if not item.get_closest_marker(impossible)]


@pytest.fixture(autouse=True)
def one_framework(request, monkeypatch):
    """A test that times Paddle leaves it imported, and every later guard would wrap all its ops."""
    if "paddle" not in request.path.parent.parts[-2:]:
        monkeypatch.delitem(finitely.guarding.FRAMEWORKS, "paddle")
