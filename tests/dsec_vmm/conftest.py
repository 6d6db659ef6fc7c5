import pytest
import trio

from dsec_vmm.host import stop_all


@pytest.fixture
def durable_home(prebuilt_home):
    """For sandboxes that outlive their hosts."""
    yield prebuilt_home
    trio.run(stop_all, prebuilt_home)
