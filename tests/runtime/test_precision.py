"""The precision and the kernels that each generation of GPU gets."""

import pytest
import torch

from engine import ModelInfo, kernels
from engine.models.layers import Output
from engine.runtime.devices import choose_precision

GPU = torch.device("cuda", 0)
T4, A100 = (7, 5), (8, 0)


@pytest.fixture
def set_capability(monkeypatch):
    monkeypatch.setattr(kernels, "is_ampere_or_newer", kernels.is_ampere_or_newer.__wrapped__)
    monkeypatch.setattr(kernels, "supports_triton", kernels.supports_triton.__wrapped__)
    return lambda capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)


@pytest.mark.parametrize(
    ("capability", "overflows_float16", "preferred", "expected"),
    [
        (A100, False, ["float16", "bfloat16"], "float16"),
        (A100, True, ["float16", "bfloat16"], "bfloat16"),
        (T4, True, ["float16", "bfloat16"], "float32"),
        (A100, False, ["bfloat16", "float16"], "bfloat16"),
        (T4, False, ["bfloat16", "float16"], "float16"),
        (A100, False, ["bfloat16"], "bfloat16"),
        (T4, False, ["bfloat16"], "float32"),
        (A100, True, ["float16"], "float32"),
    ],
)
def test_auto_precision_is_supported_by_model_and_gpu(
    set_capability, capability, overflows_float16, preferred, expected
):
    set_capability(capability)
    info = ModelInfo(8, 0, 1, overflows_float16=overflows_float16)
    assert choose_precision("auto", GPU, info, preferred) == expected


def test_gpu_before_ampere_does_not_use_triton(set_capability, caplog):
    set_capability(T4)
    assert kernels.select_backend(GPU, torch.float16) == "plain"
    assert not caplog.records


@pytest.mark.parametrize(("capability", "expected"), [(T4, torch.bfloat16), (A100, torch.float32)])
def test_bfloat16_logits_use_float32_output_only_on_ampere(set_capability, capability, expected):
    set_capability(capability)
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        layer = Output(4, 8, bias=False)
        layer.weight = torch.nn.Parameter(torch.empty(8, 4, device=GPU, dtype=torch.bfloat16))
        assert layer(torch.empty(2, 4, device=GPU, dtype=torch.bfloat16)).dtype == expected
