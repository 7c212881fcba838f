"""The kernels for a GPU, in Triton. Each function that is not plain torch launches one.

Sizes that change between calls are not specialised on, so that one compilation serves a whole job. Every launch
asks for fused multiply-adds, because Triton's default differs between its releases.
"""

from engine.kernels import plain
from engine.kernels.cuda import attention, beam, layers, packed_attention, selection, tables
from engine.kernels.fallback import with_fallback
from engine.kernels.plain import embed, mix, store_rows

activate = with_fallback(layers.activate, plain.activate)
add_norm = with_fallback(layers.add_norm, plain.add_norm)
attend = with_fallback(attention.attend, plain.attend)
attend_within = with_fallback(packed_attention.attend_within, plain.attend_within)
extend = with_fallback(tables.extend, plain.extend)
rotate = with_fallback(layers.rotate, plain.rotate)
top_k = with_fallback(selection.top_k, plain.top_k)
propose = with_fallback(beam.propose)
advance = with_fallback(beam.advance)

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
