"""In CI, a missing dependency or model fails the run."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

MODULE_SKIP = "import pytest\npytest.importorskip('absent_package')\n"
TEST_SKIPS = """
import pytest

@pytest.fixture
def dependency():
    pytest.importorskip("absent_package")

def test_package():
    pytest.importorskip("absent_package")

def test_fixture(dependency):
    pass

def test_model():
    pytest.skip("openai/whisper-tiny is not cached and can't be downloaded")

@pytest.mark.skipif(True, reason="needs a CUDA device")
def test_hardware():
    pass
"""


@pytest.mark.parametrize(
    ("ci_value", "expected"), [("true", "2 failed, 1 skipped, 2 errors"), ("", "5 skipped")], ids=["ci", "local"]
)
def test_only_hardware_skips_are_permitted_in_ci(tmp_path, ci_value, expected):
    (tmp_path / "test_module.py").write_text(MODULE_SKIP)
    (tmp_path / "test_functions.py").write_text(TEST_SKIPS)
    arguments = ["-q", "-p", "tests.conftest", "--continue-on-collection-errors", "--disable-warnings"]
    environment = os.environ | {"CI": ci_value, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    summary = re.sub(r", \d+ warnings?", "", result.stdout.splitlines()[-1])
    assert summary.partition(" in ")[0] == expected, result.stdout
