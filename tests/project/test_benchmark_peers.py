"""A benchmark's peer runs in this process if it is installed, and otherwise in its own environment."""

import os
import sys
from contextlib import closing

import numpy as np
import pytest

from benchmarks.peers import process


class ScalingAdapter:
    package, environment = "absent_package", "scaling"

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, values):
        os.write(1, b"a library's own output\n")
        return os.getpid(), (values * self.factor).tolist()


def test_installed_peer_runs_in_this_process(monkeypatch):
    monkeypatch.setattr(ScalingAdapter, "package", "numpy")
    assert process.create_peer(ScalingAdapter, 2)(np.arange(3)) == (os.getpid(), [0, 2, 4])


def test_missing_environment_names_the_make_target():
    with pytest.raises(ModuleNotFoundError, match="make peers"):
        process.create_peer(ScalingAdapter, 2)


def test_peer_process_returns_results_and_reports_a_crash():
    with closing(process.PeerProcess(sys.executable, ScalingAdapter, 2)) as peer:
        process_id, values = peer(np.arange(3))
        assert process_id != os.getpid()
        assert values == [0, 2, 4]
        with pytest.raises(ChildProcessError, match="ScalingAdapter exited with code 1"):
            peer(None)
