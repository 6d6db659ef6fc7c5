import pytest

from dsec_fs.store import Store


@pytest.fixture
def store(home):
    return Store(home.store)
