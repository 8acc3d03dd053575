"""Waits that hold on a slow machine."""

import os
import time

#: Tests shrink long waits and large sizes unless this is set.
FULL_SIZE = os.environ.get("SANDYARD_TEST_FULL_SIZE") == "1"


def wait_until(condition, timeout=60, what=None):
    """Returns the first true value of `condition()`."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what or condition}"
        time.sleep(pause := min(pause * 1.5, 0.25))
    return value
