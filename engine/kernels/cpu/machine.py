"""The instructions that Numba compiles for: this CPU's, unless NUMBA_CPU_FEATURES names others."""

import llvmlite.binding
from numba.core import config

_named: str | None = config.CPU_FEATURES  # type: ignore[attr-defined]
_flags = llvmlite.binding.get_host_cpu_features().flatten() if _named is None else _named
_FEATURES = {flag[1:] for flag in _flags.split(",") if flag.startswith("+")}

AVX2 = {"avx2", "fma"} <= _FEATURES
AVX512 = {"avx512f", "avx512bw"} <= _FEATURES
VNNI = ("avx512vnni" if AVX512 else "avxvnni") in _FEATURES
LANES = 16 if AVX512 else 8  # 32-bit numbers in a register
