"""The commands keep torch's threads from spinning, which is slow beside other busy processes."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.helpers import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only torch for Linux uses GNU OpenMP")


def get_spin_counts(arguments, directory, **variables):
    """Run a command, and return the spin count that each OpenMP runtime in it reports."""
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment = inherited | variables | {"OMP_DISPLAY_ENV": "VERBOSE"}
    process = subprocess.run(arguments, cwd=directory, env=environment, input="", capture_output=True, text=True)
    return {int(count) for count in re.findall(r"GOMP_SPINCOUNT = '(\d+)'", process.stderr)}


@pytest.mark.parametrize("name", ["train", "translate"])
def test_command_limits_spinning_before_torch_loads(name, toy, tmp_path):
    key = f"output={toy}" if name == "train" else f"checkpoint={toy}"  # train rejects this output after its imports
    (spin_count,) = get_spin_counts(command(name, key), tmp_path)
    assert spin_count <= 1000


def test_users_wait_policy_is_respected(toy, tmp_path):
    assert get_spin_counts(command("translate", f"checkpoint={toy}"), tmp_path, OMP_WAIT_POLICY="PASSIVE") == {0}
