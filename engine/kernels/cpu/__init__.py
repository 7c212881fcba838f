"""The kernels for float32 on a CPU, in Numba. A row's result never depends on the other rows."""

from engine.kernels.cpu.attention import attend, attend_within
from engine.kernels.cpu.beam import advance, propose
from engine.kernels.cpu.layers import activate, add_norm, embed
from engine.kernels.cpu.mixing import mix
from engine.kernels.cpu.rotary import rotate
from engine.kernels.cpu.selection import top_k
from engine.kernels.cpu.tables import extend, store_rows

HAS_FUSED_STEP = True

__all__ = [
    "HAS_FUSED_STEP",
    "activate",
    "add_norm",
    "advance",
    "attend",
    "attend_within",
    "embed",
    "extend",
    "mix",
    "propose",
    "rotate",
    "store_rows",
    "top_k",
]
