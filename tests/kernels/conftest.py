import pytest

from tests.kernels.devices import PORTABLE, TRITON


@pytest.fixture(params=PORTABLE + TRITON)
def device(request, monkeypatch):
    """The device to make tensors on, with the Triton or the portable back end forced."""
    monkeypatch.setenv("FINITELY_BACKEND", request.param.backend)
    return request.param.device
