"""How the project's tests are spread over workers, and what a skip means in CI."""

import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sandyard_conformance.plugin import SUITE, target_of

# Tests start hundreds of Python processes, which must not each compile every module again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a daemon or a server go to one worker."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            name = target_of(item)
            own_daemon = name not in (None, "local") or (name and SUITE in item.path.parents)
            area = item.path.relative_to(Path(__file__).parent).parts[0]
            item.add_marker(pytest.mark.xdist_group(name if own_daemon else area))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip((yield))


def _fail_a_skip(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("SANDYARD_TEST_NO_SKIPS") == "1":
        report.outcome = "failed"
        report.longrepr = f"a skip counts as a failure here: {report.longrepr[-1]}"
    return report
