import pytest

from tests.torch.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Four of them."""
    started = Ranks(4, tmp_path_factory.mktemp("ranks") / "store")
    yield started
    started.close()
