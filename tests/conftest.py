import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.router import Router


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def router(tmp_path):
    """A router that the test starts with `router.start(...)`."""
    with Router(tmp_path) as router:
        yield router
    if router.log_path.exists():
        log = router.log
        print(log[-20_000:])
        own_errors = [line for line in log.splitlines() if line[20:].startswith("ERROR")]
        assert not own_errors


@pytest.fixture
def threads():
    """For requests that run while the test goes on."""
    pool = ThreadPoolExecutor(128)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def program():
    """Finds a system program. Without it the test is skipped, except under `.ci/run`, which installs them all."""

    def find(*names):
        search = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
        path = next(filter(None, (shutil.which(name, path=search) for name in names)), None)
        if path is None:
            may_lack = names[0] in os.environ.get("MLX_SWAP_TESTS_MAY_LACK", "").split()
            give_up = pytest.fail if os.environ.get("MLX_SWAP_TESTS_NEED_PROGRAMS") and not may_lack else pytest.skip
            give_up(f"{names[0]} is not installed")
        return path

    return find
