"""The CPU's linear layers against the plain form."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

from engine import Translator, WidebeamError
from engine.kernels.cpu import machine
from engine.kernels.cpu.products import Product
from engine.models import packed
from engine.models.layers import Linear, Output
from tests.support.helpers import ROOT, random_lines, random_translator

pytestmark = pytest.mark.skipif(not machine.AVX2, reason="the packed products are for x86-64 CPUs")


def layer(kind, inputs, outputs, *arguments):
    torch.manual_seed(0)
    made = kind(inputs, outputs, True, *arguments).requires_grad_(False)
    made.weight.normal_(0, inputs**-0.5)
    made.bias.normal_()
    return made


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 6, 3), (5, 48, 16), (7, 70, 41), (301, 512, 1000)])
def test_products_equal_the_plain_form(rows, inputs, outputs):
    plain, x = layer(Linear, inputs, outputs, "relu"), torch.randn(rows, inputs)
    torch.testing.assert_close(packed.PackedLinear(plain)(x), plain(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(packed.PackedLinear(plain)))(x), plain(x))

    inputs += -inputs % 8
    weight, whole = torch.randint(-63, 64, (outputs, inputs)).char(), torch.randint(1, 128, (rows, inputs)).char()
    weight[0], whole[0] = 63, 127  # the most that 16 bits must hold
    scales, row_scales, bias = (torch.rand(size) for size in (outputs, rows, outputs))
    expected = (whole - 64.0) @ weight.float().T * scales * row_scales[:, None] + bias
    product = pickle.loads(pickle.dumps(Product(weight, bias, False, scales, 64)))
    torch.testing.assert_close(product(whole, row_scales), expected, rtol=1e-4, atol=0.1)


@pytest.mark.parametrize("without", [["avx512", "avxvnni"], ["avx512"], ["avx512vnni"]], ids=" ".join)
def test_products_are_right_on_cpus_with_fewer_instructions(without):
    import llvmlite.binding

    features = llvmlite.binding.get_host_cpu_features()
    lost = [name for name, has in features.items() if has and name.startswith(tuple(without))]
    if not lost:
        pytest.skip("this CPU lacks them anyway")
    features.update(dict.fromkeys(lost, False))
    program = "from tests.models.test_packed import *; test_products_equal_the_plain_form(13, 70, 41)"
    names = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features.flatten()}
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | names, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_equal_the_plain_form(activation, gated):
    plain, x = layer(Linear, 40, 70, activation, gated), torch.randn(9, 40) * torch.arange(9)[:, None] / 4
    torch.testing.assert_close(packed.PackedLinear(plain)(x), plain(x))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 6, 3), (7, 70, 41), (301, 512, 200)])
def test_the_sparse_product_equals_the_plain_form(rows, inputs, outputs):
    plain, x = layer(Linear, inputs, outputs), torch.randn(rows, inputs).relu()
    torch.testing.assert_close(packed.SparseLinear(plain)(x), plain(x))
    plain.weight.copy_(plain.weight.half())
    torch.testing.assert_close(packed.SparseLinear(plain, torch.float16)(x), plain(x))


def test_int8_survives_outliers_and_gives_exact_top_logits():
    plain, x = layer(Output, 256, 500), torch.randn(20, 256)
    x[:, 7] *= 30
    ours, theirs = packed.Int8Linear(plain)(x), plain(x)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    torch.testing.assert_close(ours.topk(4), theirs.topk(4))
    x[3, 0] = torch.nan
    assert packed.Int8Linear(plain)(x).isnan().any(1).tolist() == [row == 3 for row in range(20)]


@pytest.mark.parametrize("name", ["transformer", "relative"])
def test_in_int8_a_sentence_is_exactly_independent_of_its_batch(name):
    translator, lines = random_translator(name, precision="int8"), random_lines(40)
    assert translator.translate(lines, n_best=3) == [translator.translate([line], n_best=3)[0] for line in lines]


@pytest.mark.parametrize("precision", ["int8", "bfloat16", "float16"])
def test_lower_precisions_mostly_agree_with_float32(toy, toy_text, precision):
    ours, theirs = (
        Translator.load(toy, device="cpu", precision=p).translate(toy_text[0][:50]) for p in (precision, "float32")
    )
    assert sum(a.text == b.text for a, b in zip(ours, theirs, strict=True)) >= 40


def test_int8_is_refused_for_a_gru():
    with pytest.raises(WidebeamError, match="for Transformers"):
        random_translator("gru", precision="int8")
