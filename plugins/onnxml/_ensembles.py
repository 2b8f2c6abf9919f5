"""The three tree ensemble ops: read their attributes, and finish their scores."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import attrs
import numpy as np

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Op, Value, specialise
from treadle.plugins.onnxml._attributes import (
    Converters,
    choice,
    class_labels,
    feature_rows,
    reals,
    table,
)
from treadle.plugins.onnxml._forest import Mode, Trees, lay_out
from treadle.plugins.onnxml._keys import value_keys
from treadle.plugins.onnxml._scores import (
    best_label,
    both_classes,
    label_above,
    post_transform,
    transformed,
)
from treadle.plugins.onnxml._walk import Votes, combined_votes

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode

_AGGREGATES = {"AVERAGE": Op.ADD, "SUM": Op.ADD, "MIN": Op.MIN, "MAX": Op.MAX}
_LEAF = -1
_MODES = {b"LEAF": _LEAF} | {f"BRANCH_{mode.name}".encode(): int(mode) for mode in Mode}


class _Ensemble:
    """A node's trees, applied to its input. `tree_of` gives each leaf's tree, if the file does."""

    def __init__(
        self, node: OnnxNode, trees: Trees, votes: Votes, tree_of: Array | None = None
    ) -> None:
        _check(trees, votes)
        rows = feature_rows(node)
        width = specialise(rows.shape[1])
        if width < (needed := int(trees.features.max(initial=0)) + 1):
            raise InputError(f"its trees need {needed} features, and it gets {width}")
        is_double = np.float64 in (rows.dtype.numpy, trees.thresholds.dtype)
        dtype = DType.FLOAT64 if is_double else DType.FLOAT32
        thresholds = trees.thresholds.astype(dtype.numpy)
        sets = [members.astype(dtype.numpy) for members in trees.sets]
        self._forest = lay_out(attrs.evolve(trees, thresholds=thresholds, sets=sets), width)
        copies = [value_keys(ops.cast(rows, dtype), nan) for nan in self._forest.nan_keys]
        self._keys, self._node, self._tree_of = ops.concatenate(copies, 1), node, tree_of
        self.votes = attrs.evolve(votes, weights=votes.weights.astype(dtype.numpy))

    def _combined(self, votes: Votes, op: Op) -> Value:
        return combined_votes(self._keys, self._forest, votes, op, self._node.weight)

    def scores(self, aggregate: str, base: Array) -> Value:
        scores = self._combined(self.votes, op := _AGGREGATES[aggregate])
        if aggregate == "AVERAGE":
            scores = ops.divide(scores, len(self._forest.depths))
        if op is not Op.ADD:
            scores = self.where_voted(scores, 0)
        if not len(base):
            return scores
        if len(base) != self.votes.target_count:
            raise ModelError(f"it has {len(base)} base values for {self.votes.target_count} scores")
        return ops.add(scores, self._node.weight(base.astype(scores.dtype.numpy)))

    def where_voted(self, scores: Value, otherwise: float) -> Value:
        """The scores, with a number in place of each that got no vote."""
        if self._always_votes():
            return scores
        marks = attrs.evolve(self.votes, weights=np.ones_like(self.votes.weights))
        return ops.where(ops.less(0, self._combined(marks, Op.ADD)), scores, otherwise)

    def _always_votes(self) -> bool:
        """Whether each target has a tree in which every leaf votes for it."""
        votes, count = self.votes, self.votes.target_count
        tree_of = np.zeros(votes.leaf_count, int) if self._tree_of is None else self._tree_of
        pairs = np.sort(votes.leaves * count + votes.targets)
        leaves, targets = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count)
        sizes = np.bincount(tree_of)
        voters = np.bincount(tree_of[leaves] * count + targets, minlength=len(sizes) * count)
        return bool((voters.reshape(-1, count) == sizes[:, None]).any(0).all())


def _check(trees: Trees, votes: Votes) -> None:
    def within(numbers: Array, start: float, stop: float) -> bool:
        return bool(((numbers >= start) & (numbers < stop)).all())

    nodes = np.concatenate([trees.roots, trees.if_true, trees.if_false])
    if not len(trees.roots) or not within(nodes, -votes.leaf_count, len(trees.modes)):
        raise ModelError("it has no trees, or names a node that it lacks")
    if not within(trees.modes, 0, len(Mode)) or not within(trees.features, 0, math.inf):
        raise ModelError("a node has an unknown mode or a negative feature")
    if not within(votes.targets, 0, votes.target_count):
        raise ModelError(f"a leaf votes for a target that is not among its {votes.target_count}")
    if len(trees.sets) != np.count_nonzero(trees.modes == Mode.MEMBER):
        raise ModelError("it must have a set of members for each BRANCH_MEMBER node")


def _integers(node: OnnxNode, like: Array, prefix: str, *names: str) -> list[Array]:
    """Lists that must each be as long as `like`."""
    lists = [table(node, f"{prefix}_{name}", np.int64) for name in names]
    for name, numbers in zip(names, lists, strict=True):
        if len(numbers) != len(like):
            raise ModelError(f"{prefix}_{name} has {len(numbers)} elements, not {len(like)}")
    return lists


def _missing_is_true(node: OnnxNode, count: int) -> Array:
    for name in ("nodes_hitrates", "nodes_hitrates_as_tensor"):
        node.attribute(name, None)  # how often each node was reached, which changes no result
    flags = table(node, "nodes_missing_value_tracks_true", bool)
    if len(flags) not in (0, count):
        raise ModelError(f"nodes_missing_value_tracks_true has {len(flags)} elements, not {count}")
    return flags if len(flags) else np.zeros(count, bool)


def _listed_by_id(node: OnnxNode, prefix: str, target_count: int) -> _Ensemble:
    """Read the older ops, which name a node by its tree's id and its own. A root comes first."""
    modes = np.array([_MODES.get(mode, len(Mode)) for mode in node.attribute("nodes_modes")])
    thresholds, weights = reals(node, "nodes_values"), reals(node, f"{prefix}_weights")
    names = "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"
    tree_ids, ids, features, if_true, if_false = _integers(node, modes, "nodes", *names)
    vote_trees, vote_ids, targets = _integers(node, weights, prefix, "treeids", "nodeids", "ids")
    is_leaf, is_branch = modes == _LEAF, modes != _LEAF
    numbers = np.where(is_leaf, -is_leaf.cumsum(), is_branch.cumsum() - 1)
    span = int(ids.max()) + 1
    order = np.argsort(tree_ids * span + ids, kind="stable")
    ordered = (tree_ids * span + ids)[order]
    if not np.diff(ordered).all():
        raise ModelError("two nodes of a tree have the same id")

    def find(in_trees: Array, wanted: Array) -> Array:
        at = order[np.searchsorted(ordered, in_trees * span + wanted).clip(max=len(ids) - 1)]
        if (tree_ids[at] != in_trees).any() or (ids[at] != wanted).any():
            raise ModelError("it names a node that it lacks")
        return np.asarray(numbers[at])

    _, firsts, tree_of = np.unique(tree_ids, return_index=True, return_inverse=True)
    trees = Trees(
        numbers[np.sort(firsts)],
        modes[is_branch],
        features[is_branch],
        thresholds[is_branch],
        find(tree_ids[is_branch], if_true[is_branch]),
        find(tree_ids[is_branch], if_false[is_branch]),
        _missing_is_true(node, len(modes))[is_branch],
    )
    leaves = ~find(vote_trees, vote_ids)
    kept = leaves >= 0  # old exporters also list weights for branches, where no walk ends
    votes = Votes(leaves[kept], targets[kept], weights[kept], int(is_leaf.sum()), target_count)
    return _Ensemble(node, trees, votes, tree_of[is_leaf])


def _aggregate(node: OnnxNode) -> str:
    return choice(node, "aggregate_function", [*_AGGREGATES], "SUM")


def _regressor(node: OnnxNode) -> Value:
    ensemble = _listed_by_id(node, "target", node.attribute("n_targets", 1))
    scores = ensemble.scores(_aggregate(node), reals(node, "base_values"))
    return ops.cast(transformed(scores, post_transform(node)), DType.FLOAT32)


def _classifier(node: OnnxNode) -> list[Value]:
    labels, transform = class_labels(node, "classlabels_int64s"), post_transform(node)
    ensemble, base = _listed_by_id(node, "class", len(labels)), reals(node, "base_values")
    if len(labels) == 2 and len(np.unique(ensemble.votes.targets)) == 1:
        label, scores = _from_one_score(ensemble, labels, base, transform)
        return [label, ops.cast(scores, DType.FLOAT32)]
    if len(labels) == 2 and len(base) == 1:  # it belongs to the first class
        base = np.pad(base, (0, 1))
    scores = ensemble.scores("SUM", base)
    ranked = scores if len(base) else ensemble.where_voted(scores, -math.inf)
    return [
        best_label(node, ranked, labels),
        ops.cast(transformed(scores, transform), DType.FLOAT32),
    ]


def _from_one_score(
    ensemble: _Ensemble, labels: Array, base: Array, transform: str
) -> tuple[Value, Value]:
    """The label and the scores of two classes, where all votes name one and mean the second.

    If no weight is negative, the score is a probability, as in a random forest. Otherwise it is
    a margin, as in a boosted model.
    """
    votes = ensemble.votes
    names_second, is_probability = bool(votes.targets[0]), bool((votes.weights >= 0).all())
    if len(base) > (0 if names_second else 1):
        raise UnsupportedError(
            f"{len(base)} base values are not supported where only class {votes.targets[0]} of two"
            " has votes"
        )
    ensemble.votes = attrs.evolve(votes, targets=np.zeros_like(votes.targets), target_count=1)
    score = ensemble.scores("SUM", base)
    label = label_above(score, 0.5 if is_probability else 0, labels)
    if names_second:
        return label, transformed(ops.pad(score, [(0, 0), (1, 0)]), transform)
    return label, both_classes(score, transform, is_probability=is_probability)


def _tree_ensemble(node: OnnxNode) -> Value:
    """The op of opset 5, which lists branches and leaves apart, and names them by position."""
    modes, weights = table(node, "nodes_modes", np.int64), node.attribute("leaf_weights")
    names = "featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    features, if_true, true_leaf, if_false, false_leaf = _integers(node, modes, "nodes", *names)
    splits = node.attribute("nodes_splits")
    if min(if_true.min(), if_false.min()) < 0 or len(splits) != len(modes):
        raise ModelError("it must have a split and two children for each node")
    members = np.asarray(node.attribute("membership_values", []))
    ends = np.flatnonzero(np.isnan(members))  # a NaN follows each set
    trees = Trees(
        table(node, "tree_roots", np.int64),
        modes,
        features,
        splits,
        np.where(true_leaf, ~if_true, if_true),
        np.where(false_leaf, ~if_false, if_false),
        _missing_is_true(node, len(modes)),
        [part[:-1] for part in np.split(members, ends + 1)[:-1]],
    )
    (targets,) = _integers(node, weights, "leaf", "targetids")
    count = node.attribute("n_targets", 1)
    votes = Votes(np.arange(len(weights)), targets, weights, len(weights), count)
    scores = _Ensemble(node, trees, votes).scores(_aggregate(node), np.zeros(0))
    return ops.cast(transformed(scores, post_transform(node)), node[0].dtype)


CONVERTERS: Converters = {
    "TreeEnsemble": _tree_ensemble,
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": _regressor,
}
