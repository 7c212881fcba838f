"""Embeddings, norms and activations."""

import numpy as np
from torch import Tensor

from engine.kernels.cpu.calls import empty, native, unpack
from engine.kernels.cpu.exponentials import exp
from engine.kernels.cpu.programs import share
from engine.kernels.jit import F32, helper

_EMBED = "l1 f2 x f2 l1 f2"


@native(_EMBED)
def _embed(arguments: int, rows: int, part: int, parts: int) -> None:
    tokens, table, scale, position_table, positions, out = unpack(arguments, _EMBED)
    for r in range(*share(rows, part, parts)):
        row, embedding = out[r], table[tokens[r]]
        for i in range(len(row)):
            row[i] = embedding[i] * F32(scale)
        if len(position_table):
            added = position_table[positions[r]]
            for i in range(len(row)):
                row[i] += added[i]


def embed(tokens: Tensor, table: Tensor, scale: float, position_table: Tensor | None, positions: Tensor) -> Tensor:
    out = empty(len(tokens), table.shape[1])
    _embed(len(tokens), table.shape[1] / 4, tokens, table, scale, position_table, positions, out)
    return out


_ADD_NORM = "f2 f2 f1 f1 x f2 f2"


@native(_ADD_NORM)
def _add_norm(arguments: int, rows: int, part: int, parts: int) -> None:
    x, delta, weight, bias, eps, summed, normed = unpack(arguments, _ADD_NORM)
    width = x.shape[1]
    for r in range(*share(rows, part, parts)):
        row, out = summed[r], normed[r]
        if len(delta):
            for i in range(width):
                row[i] = x[r, i] + delta[r, i]
        else:
            for i in range(width):
                row[i] = x[r, i]
        mean, square = F32(0), F32(0)
        if len(bias):
            for i in range(width):
                mean += row[i]
            mean /= F32(width)
        for i in range(width):
            square += (row[i] - mean) * (row[i] - mean)
        factor = F32(1 / np.sqrt(square / width + eps))
        for i in range(width):
            out[i] = (row[i] - mean) * factor * weight[i]
        for i in range(len(bias)):
            out[i] += bias[i]


def add_norm(x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    results = empty(rows, width), empty(rows, width)
    _add_norm(rows, width / 4, x, delta, weight, bias, eps, *results)
    return results


@helper
def _sigmoid(x: np.float32) -> np.float32:
    small = exp(-abs(x))
    return (F32(1) if x > 0 else small) / (F32(1) + small)


@helper
def _normal_cdf(x: np.float32) -> np.float32:
    """The normal distribution's CDF to within 1e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    t = F32(1) / (F32(1) + F32(0.3275911 * 0.5**0.5) * abs(x))
    series = F32(1.421413741) + t * (F32(-1.453152027) + t * F32(1.061405429))
    tail = F32(0.5) * t * (F32(0.254829592) + t * (F32(-0.284496736) + t * series)) * exp(F32(-0.5) * x * x)
    return F32(1) - tail if x > 0 else tail


_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
_ACTIVATE = "f2 n f2"


@native(_ACTIVATE)
def _activate(arguments: int, rows: int, part: int, parts: int) -> None:
    hidden, kind, out = unpack(arguments, _ACTIVATE)
    width = out.shape[1]
    for r in range(*share(rows, part, parts)):
        x, y = hidden[r], out[r]
        if kind == 0:
            for i in range(width):
                y[i] = F32(0) if x[i] < 0 else x[i]
        elif kind == 1:
            for i in range(width):
                y[i] = x[i] * _normal_cdf(x[i])
        elif kind == 2:  # (1 + tanh z) / 2 is the sigmoid of 2z
            for i in range(width):
                y[i] = x[i] * _sigmoid(F32(2 * (2 / np.pi) ** 0.5) * (x[i] + F32(0.044715) * x[i] * x[i] * x[i]))
        else:
            for i in range(width):
                y[i] = x[i] * _sigmoid(x[i])
        values = x[width:]
        for i in range(len(values)):
            y[i] *= values[i]


def activate(hidden: Tensor, activation: str, gated: bool) -> Tensor:
    rows, width = hidden.shape
    out = empty(rows, width // 2 if gated else width)
    _activate(rows, width / 2, hidden, _ACTIVATIONS.index(activation), out)
    return out
