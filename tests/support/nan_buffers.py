"""Importing `nan_filled_buffers` into a test module makes every uninitialised buffer in its tests hold NaN."""

import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def nan_filled_buffers():
    """In deterministic mode, `torch.empty` fills floats with NaN and integers with their maximum.

    The CPU kernels' scratch memory is allocated as bytes, and 0xFF bytes are NaN as floats.
    """
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports the whole compiler
    yield
    torch._C._set_deterministic_algorithms(False)
