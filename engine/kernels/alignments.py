"""A quick form of CTC's forward algorithm, for the labellings that a beam search has found.

It multiplies probabilities and skips the states that hold almost none, so it is right only for likely labellings.
`lattice.ctc.ctc_log_prob` is right for any labelling, but would make the beam search several times slower.
"""

import numpy as np

from engine.kernels.jit import Array, kernel

_NEGLIGIBLE = 1e-200  # a share of the frame's total. Only the band of states above it is worked on.


@kernel
def total_log_prob(probabilities: Array, states: Array) -> float:
    """`probabilities` is float64 [T, V]. `states` has the labels, with a blank before, between and after them."""
    size = len(states)
    skips = np.zeros(size)
    for s in range(2, size):
        skips[s] = states[s] != states[s - 2]
    old, new = np.zeros(size + 2), np.zeros(size + 2)  # state s is at s + 2
    old[2], low, high, log_scale, scale = 1.0, 0, 1, 0.0, 1.0
    for t in range(len(probabilities)):
        high, total = min(high + 2, size), 0.0
        for s in range(np.uint64(low), np.uint64(high)):
            one, two = s + np.uint64(1), s + np.uint64(2)
            new[two] = (old[two] + old[one] + skips[s] * old[s]) * scale * probabilities[t, states[s]]
            total += new[two]
        if total < _NEGLIGIBLE:
            return -np.inf
        new[low], new[low + 1] = 0, 0
        while new[low + 2] <= _NEGLIGIBLE * total:
            new[low + 2], low = 0, low + 1
        while new[high + 1] <= _NEGLIGIBLE * total:
            new[high + 1], old[high + 1], high = 0, 0, high - 1
        old, new, log_scale, scale = new, old, log_scale - np.log(scale), 1 / total
    return float(log_scale + np.log(old[-1] * (high == size) + old[-2] * (low <= size - 2)))
