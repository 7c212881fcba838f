"""The comparison that `benchmarks/gpu.sh --quick` makes between the fused and the reference path."""

import logging

from benchmarks.quick import check_trained_model


def test_parity_check_decodes_on_both_paths(toy, caplog):
    with caplog.at_level(logging.DEBUG, "engine.runtime.runners"):
        results = check_trained_model(toy, "cpu")
    assert results["passed"]
    assert "in the fused kernels" in caplog.messages[0]
    assert "in torch, because the backend has no fused step" in caplog.messages[-1]
