"""What support vector machines need besides products and formulas."""

from typing import Any

from calrt_async.kernels.classic import DISTANCE_VECTORS
from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    F32,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    constant,
    load,
    loop,
    store,
)
from calrt_async.kernels.native.keys import F64
from calrt_async.kernels.native.sweep import Block, block_function

_LEAST_ODDS = 1e-7
_ROUNDS = 100


def distances() -> Any:
    """Squared, and from differences, since a product would cancel between near neighbours.

    Operands: output, x (with no column stride), the points as columns (with no row stride), the
    count of features, and their strides in those two. Columns come in whole `DISTANCE_VECTORS`.
    """

    def generate(block: Block) -> None:
        out, x, points = block.operands(3)
        features, x_stride, points_stride = map(block.setting, range(3, 6))
        for column in loop(block.columns, step=DISTANCE_VECTORS * LANES):
            for row in loop(block.rows):
                totals = [Variable(emit.floats(0)) for _ in range(DISTANCE_VECTORS)]
                for feature in loop(features):
                    own = emit.splat(load(x.row(row) + feature * x_stride, kind=F32))
                    line = points.address + feature * points_stride + 4 * column
                    for index, total in enumerate(totals):
                        gap = own - load(line + VECTOR_BYTES * index)
                        total.value += gap * gap
                for index, total in enumerate(totals):
                    store(out.row(row) + 4 * column + VECTOR_BYTES * index, total.value)

    return block_function(generate)


class _Doubles:
    def __init__(self, address: Value) -> None:
        self._address = address

    def __getitem__(self, index: Value) -> Value:
        return load(self._address + 8 * index, kind=F64)

    def __setitem__(self, index: Value, x: Any) -> None:
        store(self._address + 8 * index, constant(x, F64))


def _fill_form(form: _Doubles, odds: Value, classes: Value) -> None:
    for index in loop(classes):
        form[index * (classes + 1)] = 0
    pair = Variable(odds)
    for first in loop(classes):
        for second in loop(classes, start=first + 1):
            wins = load(pair.value, kind=F32).convert("fpext", F64)
            wins = emit.at_most(emit.at_least(wins, _LEAST_ODDS), 1 - _LEAST_ODDS)
            form[first * classes + second] = form[second * classes + first] = wins * (wins - 1)
            form[first * (classes + 1)] += (1 - wins) * (1 - wins)
            form[second * (classes + 1)] += wins * wins
            pair.value += 4


def _settle(p: _Doubles, image: _Doubles, form: _Doubles, classes: Value) -> None:
    count, rounds = classes.convert("sitofp", F64), Variable(constant(0))
    level = Variable(constant(0, F64))  # which every class's image has at the optimum

    def is_moving() -> Value:
        level.value, far = constant(0, F64), Variable(constant(0, emit.I1))
        for row in loop(classes):
            image[row] = 0
            for column in loop(classes):
                image[row] += form[row * classes + column] * p[column]
            level.value += p[row] * image[row]
        for row in loop(classes):
            gap = (image[row] - level.value) * count
            far.value |= (gap >= 0.005) | (gap <= -0.005)
        return far.value & (rounds.value < _ROUNDS)

    for index in loop(classes):
        p[index] = 1 / count
    for _ in emit.loop_while(is_moving):
        rounds.value += 1
        for row in loop(classes):
            own = form[row * (classes + 1)]
            step = (level.value - image[row]) / own
            shrink = 1 / (1 + step)
            level.value = (level.value + step * (step * own + 2 * image[row])) * shrink * shrink
            p[row] += step
            for column in loop(classes):
                image[column] = (image[column] + step * form[row * classes + column]) * shrink
                p[column] *= shrink


def couple() -> Any:
    """As `ops.ml.svm._couple`. Operands: output, and each pair's odds. Both have packed rows."""

    def generate(block: Block) -> None:
        out, odds = block.operands(2)
        p, image, form = (_Doubles(block.scratch + 8 * block.columns * i) for i in range(3))
        for row in loop(block.rows):
            _fill_form(form, odds.row(row), block.columns)
            _settle(p, image, form, block.columns)
            for index in loop(block.columns):
                store(out.row(row) + 4 * index, p[index].convert("fptrunc", F32))

    return block_function(generate)
