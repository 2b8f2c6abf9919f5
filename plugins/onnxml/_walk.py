"""The kernel that takes each sample down each tree, and combines the votes of the leaves.

A thread takes one sample through one chunk of the forest. It walks several trees at once, since
each step of one walk waits for two loads. Samples change faster than chunks, so a large forest is
read from memory only once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from treadle import ops
from treadle.ir import (
    Array,
    Assign,
    Buffer,
    DType,
    Expr,
    Index,
    KernelBuilder,
    KernelCall,
    Let,
    Literal,
    Op,
    Temp,
    Value,
    apply,
    below,
    ceil_div,
)
from treadle.plugins.onnxml._forest import CHILD, COLUMN, LEAF, THRESHOLD, Forest

_ABREAST = 8  # walks at once. With more, their slots no longer fit in the registers of x86-64
_THREADS = 32
_CHUNK_BYTES = 256 * 1024  # half of a small L2 cache
_MOST_CHUNKS = 32  # each has its own partial scores
_SHALLOW = 10  # up to this depth, a test for an early end costs more than it saves
_NEUTRAL = {Op.ADD: 0, Op.MIN: math.inf, Op.MAX: -math.inf}


@attrs.frozen
class Votes:
    """Leaf `leaves[k]` gives `weights[k]` to `targets[k]`."""

    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int
    target_count: int

    def tables(self, op: Op) -> list[Array]:
        """A row of weights for each leaf, and their targets unless there is a column for each.

        In a boosted classifier, each leaf votes for just one of the classes.
        """
        counts = np.bincount(self.leaves, minlength=self.leaf_count)
        width = max(1, int(counts.max()))
        if 4 * width >= self.target_count:
            shape = self.leaf_count, self.target_count
            weights = np.full(shape, _NEUTRAL[op], self.weights.dtype)
            combine = {Op.ADD: np.add, Op.MIN: np.minimum, Op.MAX: np.maximum}[op]
            combine.at(weights.reshape(-1), self.leaves * shape[1] + self.targets, self.weights)
            return [weights]
        order = np.argsort(self.leaves, kind="stable")
        leaves = self.leaves[order]
        places = leaves, np.arange(len(leaves)) - (counts.cumsum() - counts)[leaves]
        weights = np.full((self.leaf_count, width), _NEUTRAL[op], self.weights.dtype)
        targets = np.zeros(weights.shape, np.uint32)
        weights[places], targets[places] = self.weights[order], self.targets[order]
        return [weights, targets]


def combined_votes(
    keys: Value, forest: Forest, votes: Votes, op: Op, weight: Callable[[Array], Value]
) -> Value:
    """`[sample, target]`: the sum, least or greatest of the votes. `weight` takes each table."""
    trees = len(forest.depths)
    abreast = ceil_div(trees, ceil_div(trees, _ABREAST))
    teams = ceil_div(trees, abreast)
    depths = np.pad(forest.depths, (0, teams * abreast - trees)).reshape(teams, abreast).max(1)
    tables = [forest.slots, depths.astype(np.uint32), *votes.tables(op)]
    operands = (keys, *map(weight, tables))
    sources = tuple(Buffer(value.dtype, value.shape, label="x") for value in operands)
    chunks = min(_MOST_CHUNKS, ceil_div(forest.slots.nbytes, _CHUNK_BYTES))
    chunk_size = ceil_div(teams, chunks)

    builder, samples = KernelBuilder("trees"), keys.shape[0]
    shape = ceil_div(teams, chunk_size), samples, votes.target_count
    partials = builder.output(operands[3].dtype, shape)
    scores = builder.private(partials.dtype, [votes.target_count], "scores")
    chunk = builder.group(shape[0])
    sample = builder.group(ceil_div(samples, _THREADS)) * _THREADS + builder.thread(_THREADS)
    walker = _Walker(builder, sample, int(depths.max()), *sources[:3])
    with builder.when(below(sample, samples)):
        with builder.loop(votes.target_count) as target:
            builder.store(scores[target], _NEUTRAL[op])
        with builder.loop(chunk_size) as step:
            team = chunk * chunk_size + step
            with builder.when(below(team, teams)):
                roots = [team * abreast + k for k in range(abreast)]
                for tree, slot in zip(roots, walker.descend(team, roots, trees), strict=True):
                    with builder.when(below(tree, trees)):
                        _vote(builder, walker.leaf(slot), op, scores, *sources[3:])
        with builder.loop(votes.target_count) as target:
            builder.store(partials[chunk, sample, target], builder.load(scores[target]))
    result = KernelCall(builder.finish(), sources, (partials,), operands).output()
    return ops.squeeze(result, [0]) if shape[0] == 1 else ops.reduce(ops.Fold(op), result, [0])


@attrs.frozen
class _Walker:
    """One sample in the kernel that is being built. `depths` has the depth of each team."""

    builder: KernelBuilder
    sample: Index
    deepest: int
    keys: Buffer
    slots: Buffer
    depths: Buffer

    def descend(self, team: Index, roots: Sequence[Index], trees: int) -> list[Temp]:
        """The slots of the leaves that a team of trees reaches. The last team may be short."""
        builder, last = self.builder, Literal(trees - 1, DType.UINT32)
        walks = [self._variable(apply(Op.MIN, root, last)) for root in roots]
        moving = self._variable(Literal(True, DType.BOOL))
        depth = builder.index(builder.load(self.depths[team]), self.deepest + 1)
        with builder.loop(self.deepest, stop=depth):
            ends_early = self.deepest > _SHALLOW
            with builder.when(moving if ends_early else ()):
                changes = []
                for walk in walks:
                    following = self._step(walk)
                    if ends_early:
                        changes.append(builder.let(apply(Op.XOR, walk, following)))
                    builder.emit(Assign(walk, following))
                if changes:
                    builder.emit(Assign(moving, functools.reduce(operator.or_, changes) > 0))
        return walks

    def leaf(self, slot: Expr) -> Expr:
        at = self.builder.index(slot, self.slots.shape[0])
        return self._unsigned(self.builder.load(self.slots[at, LEAF]))

    def _step(self, slot: Expr) -> Expr:
        builder = self.builder
        at = builder.index(slot, self.slots.shape[0])
        column, threshold, child = (
            builder.load(self.slots[at, field]) for field in (COLUMN, THRESHOLD, CHILD)
        )
        place = builder.index(self._unsigned(column), self.keys.shape[1])
        is_high = builder.load(self.keys[self.sample, place]) > threshold
        return builder.let(self._unsigned(child) + is_high.cast(DType.UINT32))

    def _variable(self, value: Expr) -> Temp:
        self.builder.emit(Let(variable := Temp(value.dtype), value))
        return variable

    @staticmethod
    def _unsigned(value: Expr) -> Expr:
        """A signed index might count from the end, which costs more to check."""
        return value.cast(DType.UINT32)


def _vote(
    builder: KernelBuilder,
    leaf: Expr,
    op: Op,
    scores: Buffer,
    weights: Buffer,
    targets: Buffer | None = None,
) -> None:
    row = builder.index(leaf, weights.shape[0])
    with builder.loop(weights.shape[1]) as k:
        target = builder.index(builder.load(targets[row, k]), scores.size) if targets else k
        weight = builder.load(weights[row, k])
        builder.store(scores[target], apply(op, builder.load(scores[target]), weight))
