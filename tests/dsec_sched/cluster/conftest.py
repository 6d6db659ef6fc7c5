import pytest


@pytest.fixture
def cluster(shared):
    """The module's `shared` cluster, whole before and after the test, and left with no sandboxes."""
    with shared.outside.entered():
        shared.wait_whole()
        yield shared
        shared.wait_whole()
        with shared.client() as client:
            for box in client.list(all=True):
                box.close()
