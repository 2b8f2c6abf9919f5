"""Lay out decision trees as one table of integers, in which every step is the same.

A row of the table, a *slot*, holds a node: a column of the keys, a threshold, the slot of its first
child, and a leaf's number. The second child has the next slot, so a step needs no branch:

    slot = child[slot] + (keys[column[slot]] > threshold[slot])

A leaf has the greatest threshold and is its own child, so further steps leave it where it is. The
first slots hold the roots. Features are compared as integer keys (see `_keys`), and a branch sends
a missing value its way by reading the copy of the features in which NaN is least, or greatest.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from treadle import ModelError
from treadle.ir import Array
from treadle.plugins.onnxml._keys import array_keys

COLUMN, THRESHOLD, CHILD, LEAF = range(4)


class Mode(enum.IntEnum):
    """What a branch tests, by ONNX's numbers."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


@attrs.frozen
class Trees:
    """Branches as a file lists them. A root or a child is a branch's number, or `~leaf`."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    sets: Sequence[Array] = ()
    """The members of each `MEMBER` branch, in order."""


@attrs.frozen
class Forest:
    slots: Array
    depths: Array
    """The most steps that each tree takes."""
    nan_keys: tuple[int, ...]
    """For each copy of the features, the key of a missing value."""


class _Splits(NamedTuple):
    """Branches that go to `low` if a key is at most the threshold, and else to `high`."""

    features: Array
    thresholds: Array
    low: Array
    high: Array
    missing_is_low: Array


def lay_out(trees: Trees, feature_count: int) -> Forest:
    splits = _as_splits(trees)
    limits, count = np.iinfo(splits.thresholds.dtype), len(trees.roots)
    sides, copies = np.unique(splits.missing_is_low, return_inverse=True)
    nan_keys = tuple(int(limits.min if is_low else limits.max) for is_low in sides)
    nodes = np.concatenate([trees.roots, np.stack([splits.low, splits.high], 1).reshape(-1)])
    slots = np.zeros((len(nodes), 4), limits.dtype)
    slots[:, THRESHOLD], slots[:, CHILD] = limits.max, np.arange(len(nodes))
    slots[:, LEAF] = np.maximum(~nodes, 0)
    branches = nodes[is_branch := nodes >= 0]
    slots[is_branch, COLUMN] = (splits.features + copies * feature_count)[branches]
    slots[is_branch, THRESHOLD] = splits.thresholds[branches]
    slots[is_branch, CHILD] = count + 2 * branches
    return Forest(slots, _depths(splits, trees.roots), nan_keys or (0,))


def _as_splits(trees: Trees) -> _Splits:
    modes, limits = trees.modes, np.iinfo(f"i{trees.thresholds.itemsize}")
    true_is_high = (modes == Mode.GTE) | (modes == Mode.GT)
    # No test against a NaN holds, so its key lies beyond all numbers on the side of truth.
    keys = array_keys(trees.thresholds, np.where(true_is_high, limits.max - 2, limits.min + 2))
    splits = _Splits(
        trees.features,
        keys - ((modes == Mode.LT) | (modes == Mode.GTE)),
        np.where(true_is_high, trees.if_false, trees.if_true),
        np.where(true_is_high, trees.if_true, trees.if_false),
        trees.missing_is_true != true_is_high,
    )
    return _with_searches(trees, splits) if (modes >= Mode.EQ).any() else splits


def _with_searches(trees: Trees, splits: _Splits) -> _Splits:
    """Replace each test for equality or membership by a binary search among ranges of keys."""
    least, sets = int(np.iinfo(splits.thresholds.dtype).min), iter(trees.sets)
    columns = [column.tolist() for column in splits]

    def put(branch: int, feature: int, ends: list[int], children: list[int]) -> None:
        """Child `k` takes the keys up to `ends[k]`, and the last child takes the rest."""
        middle, halves = len(ends) // 2, []
        for part in (slice(None, middle + 1), slice(middle + 1, None)):
            if len(own := children[part]) == 1:
                halves.append(own[0])
                continue
            halves.append(len(columns[0]))
            for column in columns:
                column.append(0)
            put(halves[-1], feature, ends[part][: len(own) - 1], own)
        for column, entry in zip(columns, (feature, ends[middle], *halves, True), strict=True):
            column[branch] = entry

    for branch in np.flatnonzero(trees.modes >= Mode.EQ).tolist():
        feature, key, inside, outside, missing_is_true = (column[branch] for column in columns)
        missing, members = inside if missing_is_true else outside, [key]
        if (mode := trees.modes[branch]) == Mode.NEQ:  # a NaN differs from everything
            missing, inside, outside = inside, outside, inside
        elif mode == Mode.MEMBER:
            members = np.unique(array_keys(next(sets), least + 2)).tolist()
        ends = [end for member in members for end in (member - 1, member)]
        children = [*[outside, inside] * len(members), outside]
        if missing != outside or not members:
            ends, children = [least, *ends], [missing, *children]
        put(branch, feature, ends, children)
    return _Splits(*(np.array(new, old.dtype) for new, old in zip(columns, splits, strict=True)))


def _depths(splits: _Splits, roots: Array) -> Array:
    """Work upwards from the leaves, a level at a time."""
    leaf = len(splits.low)  # one entry stands for all the leaves
    heights = np.append(np.full(leaf, -1), 0)
    low, high, roots = (np.where(x < 0, leaf, x) for x in (splits.low, splits.high, roots))
    pending, level = np.arange(leaf), 0
    while len(pending):
        ready = (heights[low[pending]] >= 0) & (heights[high[pending]] >= 0)
        if not ready.any():
            raise ModelError("its nodes form a cycle")
        level += 1
        heights[pending[ready]], pending = level, pending[~ready]
    return np.asarray(heights[roots])
