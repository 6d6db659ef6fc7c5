"""The suite of behaviour that every backend passes, here against the agent built with ASan and UBSan."""

from tests.integration.test_commands import *  # noqa: F403
from tests.integration.test_files import *  # noqa: F403
from tests.integration.test_shells import *  # noqa: F403
