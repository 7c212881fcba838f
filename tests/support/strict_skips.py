"""A pytest plugin for CI, where a missing package or hub model must not pass as a skipped test.

With the variable CI set, a skip is a failure unless its reason is the hardware, the platform or the absent corpora.
"""

import os
import re

import pytest

_PERMITTED_REASON = re.compile(r"\b(CUDA|GPU|CPUs?|AVX\w*|Linux|fork|WIDEBEAM_DATA)\b|/proc\b")


def _fail_unless_permitted(report):
    if (
        report.skipped
        and not hasattr(report, "wasxfail")
        and os.environ.get("CI", "").lower() not in ("", "false", "0")
    ):
        path, line_number, reason = report.longrepr
        if not _PERMITTED_REASON.search(reason):
            report.outcome = "failed"
            report.longrepr = f"{path}:{line_number}: this skip is not permitted in CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unless_permitted((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_unless_permitted((yield))
