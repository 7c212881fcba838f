import errno
import math
import os
import subprocess
import sys
from functools import partial

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Translator, kernels
from engine.kernels import cpu, jit, plain
from engine.kernels.cpu import machine
from engine.models.pool import Pools
from engine.search.beam import BeamSearch
from engine.search.requests import Entry, Request, Room
from tests.support.helpers import ROOT, batches, hash_models, random_lines, random_network, random_translator, spelt
from tests.support.kernel_checks import CHECKS, FUSED_CASES, check_fused_step, random_table
from tests.support.oracles import Digits


def test_the_plain_top_k_is_a_stable_sort():
    x = torch.randn(50, 40, generator=torch.Generator().manual_seed(0)).round()
    values, columns, _ = plain.top_k(x, 12)
    expected = x.sort(dim=1, descending=True, stable=True)
    assert torch.equal(values, expected.values[:, :12]) and torch.equal(columns, expected.indices[:, :12])


@pytest.mark.parametrize("check", CHECKS)
def test_cpu_kernels_equal_their_twins(check):
    check(cpu, "cpu", torch.float32)


@pytest.mark.skipif(not machine.AVX2, reason="only int8 has such a pool, and it needs AVX2")
def test_a_float16_pool_on_a_cpu_is_written_and_read_as_its_rounded_values():
    torch.manual_seed(0)
    table, projected = random_table(2, 3, 9, [9, 4], "cpu"), torch.randn(2, 3, 15, 12)
    pool, values, rows = torch.empty(55, 2, 5, 12).half(), torch.randn(55, 2, 5, 12), torch.randperm(55).int()
    cpu.store_rows(pool, rows, values.flatten(1, 2))
    assert torch.equal(pool[rows], values.half())
    projected[:, :, 5:] = projected[:, :, 5:].half()
    expected = plain.attend(projected, 5, pool.float(), table, None, None, 0.3)
    torch.testing.assert_close(cpu.attend(projected, 5, pool, table, None, None, 0.3), expected)


def test_triton_kernels_equal_their_twins_in_the_interpreter():
    pytest.importorskip("triton")
    arguments = [sys.executable, "-m", "tests.support.kernel_checks"]
    done = subprocess.run(
        arguments, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_triton_kernels_equal_their_twins_on_a_gpu(check, dtype):
    from engine.kernels import cuda

    check(cuda, "cuda", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("options", FUSED_CASES)
def test_the_fused_step_equals_the_torch_step_on_a_gpu(options):
    check_fused_step(partial(random_translator, "relative", device="cuda"), random_lines(20), options)


@given(
    hash_models(9),
    batches,
    st.sampled_from(["classic", "transformers", "ctranslate2"]),
    st.integers(1, 6),
    st.fixed_dictionaries(
        {"max_len": st.integers(3, 9)},
        optional={
            "min_len": st.integers(0, 3),
            "banned_tokens": st.lists(st.integers(0, 1), max_size=1),
            "renormalize": st.booleans(),
            "forced_first": st.just(1),
            "forced_last": st.just(0),
            "no_repeat_ngram": st.just(2),
        },
    ),
    st.data(),
)
@settings(max_examples=150)
def test_the_fused_step_equals_the_torch_step(model, batch, rule, B, options, data):
    options |= {"rule": rule, "B": B, "n_best": data.draw(st.integers(1, B))}
    if rule == "transformers":
        options["early_stopping"] = data.draw(st.sampled_from([False, True, "never"]))
    if rule == "ctranslate2":
        options["patience"] = data.draw(st.sampled_from([0.5, 1, 2]))
    check_fused_step(model.translator, spelt(batch), options)


@pytest.mark.parametrize(
    ("name", "dtype", "capability", "options"),
    [
        ("relative", torch.bfloat16, 90, {"rule": "ctranslate2", "B": 4}),
        ("transformer", torch.float16, 80, {"rule": "transformers", "B": 20, "early_stopping": "never"}),
        ("transformer", torch.float32, 90, {"B": 2, "banned_tokens": [5], "no_repeat_ngram": 2}),
        ("prompted", torch.bfloat16, 90, {"rule": "transformers", "B": 4}),
    ],
)
def test_every_triton_kernel_of_a_step_compiles_as_it_is_launched(name, dtype, capability, options, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    compiled = {}

    def compile_instead(kernel, *arguments, grid, warmup, **launch):
        named = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {p.name: named[p.name] for p in kernel.params if p.is_constexpr or named[p.name] is None}
        types = {key: "constexpr" if key in constants else mangle_type(value) for key, value in named.items()}
        if (key := (kernel.__name__, repr(types), repr(constants))) not in compiled:
            source = triton.compiler.ASTSource(kernel, types, constants)
            compiled[key] = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=launch)
        for output in {"positions", "columns"} & named.keys():  # which torch goes on to use as indices
            named[output].zero_()

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    monkeypatch.setattr(kernels, "select_backend", lambda device, dtype: "cuda")
    network, info = random_network(name)
    translator = Translator(network.to(dtype), Digits(), info)
    beam = translator.settings(**options)
    with torch.inference_mode():
        search = BeamSearch(translator.engine.model, beam, [beam.ranking], 2, Room(8, 8), Pools(99), None)
        search.admit(0, [Entry([Request([5, 6], 8)], beam, [beam.ranking])], np.arange(1), 99)
        search.step(2, search.any_age)
    assert len({name for name, *_ in compiled}) == 6 + 2 * (name == "prompted")
    assert all(each.asm["cubin"] for each in compiled.values())


@pytest.mark.parametrize(
    ("beams", "heads", "kv_heads", "head_dim"), [(5, 8, 8, 64), (4, 9, 3, 64), (4, 16, 8, 128), (256, 16, 8, 128)]
)
def test_one_request_with_long_keys_runs_enough_programs(beams, heads, kv_heads, head_dim):
    from engine.kernels.cuda import attention

    queries = torch.empty(1, beams, heads, head_dim, dtype=torch.bfloat16)
    config = attention.select_launch_config(queries, heads, kv_heads, has_long_keys=True)
    tile_count = math.ceil(beams * heads / kv_heads / config.block_m)  # each tile reads a KV head once
    assert tile_count * kv_heads * config.split_count >= 128
    assert tile_count == 1 or config.block_m >= 64


@pytest.mark.parametrize("damage", ["empty index", "empty code", "full disk"])
def test_a_bad_kernel_cache_costs_only_time(damage, tmp_path, monkeypatch):
    def double(x):
        return 2 * x

    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    if damage == "full disk":
        monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "_open_for_write", no_space)
    else:
        assert jit.kernel(double)(1) == 2
        (file,) = tmp_path.rglob("*.nbi" if damage == "empty index" else "*.nbc")
        file.write_bytes(b"")
    assert jit.kernel(double)(2) == 4
    assert (again := jit.kernel(double))(3) == 6 and bool(again.stats.cache_hits) == (damage != "full disk")
