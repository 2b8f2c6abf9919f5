"""The ops of `ai.onnx.ml`, against ONNX Runtime."""

import collections
import functools
import pickle

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_nodes import OneNode

import treadle
from treadle import InputError, ModelError, UnsupportedError

node = functools.partial(OneNode, "ai.onnx.ml")
tensor = numpy_helper.from_array
RANDOM = np.random.default_rng(0)
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
# Samples and thresholds both come from these, so that many tests are on the edge.
EDGES = np.float32([-np.inf, -2, -1e-45, -0.0, 0, 1e-45, 0.5, 1, 2, np.inf, np.nan])


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def floats(count):
    return normal(count).tolist()


def name(case):
    return case.model.graph.node[0].op_type


X, COUNTS, ODD = normal(6, 4), RANDOM.integers(-2, 5, (6, 4)), RANDOM.choice(EDGES, (12, 4))
FEATURES = [
    node("Scaler", X, offset=floats(4), scale=floats(4)),
    node("Scaler", COUNTS[0], offset=[0.5], scale=[3.0]),
    node("Scaler", np.float64(X), offset=floats(4), scale=floats(4)),
    *(node("Normalizer", np.vstack([X, X * 0]), norm=norm) for norm in ("MAX", "L1", "L2")),
    node("Binarizer", X, threshold=0.3),
    node("Imputer", ODD, imputed_value_floats=floats(4), replaced_value_float=np.nan),
    node("Imputer", COUNTS, imputed_value_int64s=[9], replaced_value_int64=-1),
    node("ArrayFeatureExtractor", X, np.int64([[3], [0], [3]])),
    node("ArrayFeatureExtractor", COUNTS[0], np.int64([2, 1])),
    node("OneHotEncoder", COUNTS, cats_int64s=[3, -1, 0]),
    node("OneHotEncoder", np.float32([1.5, 0]), cats_int64s=[0, 1], zeros=0),
    node("FeatureVectorizer", X, normal(6, 2, 2), inputdimensions=[3, 6]),
    node("LabelEncoder", COUNTS, version=2, keys_int64s=[4, -2, 1], values_floats=floats(3)),
    node("LabelEncoder", ODD, version=4, keys_floats=[np.nan, 0, 2], values_int64s=[5, 6, 7]),
    node(
        "LabelEncoder",
        COUNTS * 50,
        version=4,
        keys_tensor=tensor(RANDOM.permutation(151)),
        values_tensor=tensor(np.float64(normal(151))),
        default_tensor=tensor(np.float64([7])),
    ),
]


@pytest.mark.parametrize("case", FEATURES, ids=name)
def test_features_are_prepared_alike(case):
    case.check()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("scores", [1, 2, 3])
def test_linear_models(scores, transform):
    options = {"coefficients": (normal(scores * 4) / 20).tolist(), "post_transform": transform}
    options["intercepts"] = [0.4 * (transform == "PROBIT")] * scores
    x = np.vstack([X, np.float32([[0, 0, 0, 0]] * (transform != "SOFTMAX_ZERO")).reshape(-1, 4)])
    node("LinearRegressor", x, targets=scores, **options).check()
    if scores > 1 or transform != "PROBIT":
        labels = [7, 5, 9][: max(scores, 2)]
        node("LinearClassifier", x, classlabels_ints=labels, outputs=2, **options).check()


def machine(kernel, vectors):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": floats(vectors * 4),
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    for one_class in (0, 1):
        options = {"coefficients": floats(5), "rho": [0.1], "one_class": one_class}
        node("SVMRegressor", X, n_supports=5, **machine(kernel, 5), **options).check()
    node("SVMRegressor", X, coefficients=floats(4), rho=[1.0], kernel_params=[0.0] * 3).check()
    for counts in ([2, 3], [2, 1, 3, 2]):
        for extra in ({}, {"post_transform": "LOGISTIC"}, {"probabilities": True}):
            classifier(kernel, counts, **extra).check()


def classifier(kernel, counts, probabilities=False, **options):
    classes = len(counts)
    pairs = classes * (classes - 1) // 2
    if probabilities:
        options |= {"prob_a": floats(pairs), "prob_b": floats(pairs)}
    options |= {"coefficients": floats((classes - 1) * sum(counts)), "rho": floats(pairs)}
    options |= {"classlabels_ints": [7, 5, 9, 1][:classes], "vectors_per_class": counts}
    return node("SVMClassifier", X, outputs=2, **machine(kernel, sum(counts)), **options)


def forest(prefix, vote, trees=5, depth=4, modes=MODES):
    """The attributes of random trees. `vote(tree)` gives a leaf's weights by target."""
    lists = collections.defaultdict(list)

    def grow(tree, ids, level):
        row, own = len(lists["nodes_modes"]), next(ids)
        is_leaf = level == depth or RANDOM.random() < 0.25
        fields = {
            "treeids": tree,
            "nodeids": own,
            "modes": "LEAF" if is_leaf else f"BRANCH_{RANDOM.choice(modes)}",
            "featureids": int(RANDOM.integers(4)),
            "values": float(RANDOM.choice(EDGES)),
            "missing_value_tracks_true": int(RANDOM.integers(2)),
            "hitrates": 1.0,
            "truenodeids": 0,
            "falsenodeids": 0,
        }
        for field, value in fields.items():
            lists[f"nodes_{field}"].append(value)
        for side in () if is_leaf else ("true", "false"):
            lists[f"nodes_{side}nodeids"][row] = grow(tree, ids, level + 1)
        for target, weight in vote(tree).items() if is_leaf else ():
            for field, value in {"treeids": tree, "nodeids": own, "ids": target}.items():
                lists[f"{prefix}_{field}"].append(value)
            lists[f"{prefix}_weights"].append(float(weight))
        return own

    for tree in range(trees):
        grow(tree, iter(range(1 << 30)), 0)
    return dict(lists)


def some_of(count):
    return lambda _: {int(k): RANDOM.normal() for k in RANDOM.integers(count, size=2)}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3, 12])
def test_tree_regressors(aggregate, targets):
    options = {
        "n_targets": targets,
        "aggregate_function": aggregate,
        "base_values": floats(1) if targets == 1 else None,
    }
    node("TreeEnsembleRegressor", ODD, **forest("target", some_of(targets)), **options).check()


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_trees_on_other_dtypes(dtype):
    trees = forest("class", some_of(3))
    if dtype is np.float64:
        trees["nodes_values_as_tensor"] = tensor(np.float64(trees.pop("nodes_values")) + 1e-12)
    x, options = dtype(COUNTS), {"classlabels_int64s": [7, 5, 9], "outputs": 2, "version": 3}
    node("TreeEnsembleClassifier", x, **trees, **options).check()


CLASSIFIERS = {
    "random forest": (lambda _: {0: RANDOM.random() / 5}, 2, 0),
    "boosted": (lambda _: {0: RANDOM.normal()}, 2, 1),
    "votes for the second class": (lambda _: {1: RANDOM.normal()}, 2, 0),
    "multiclass forest": (lambda _: dict(enumerate(RANDOM.random(3) / 5)), 3, 0),
    "multiclass boosted": (lambda tree: {tree: RANDOM.normal()}, 5, 5),
    "classes with no vote": (lambda _: {int(RANDOM.integers(6)): -RANDOM.random()}, 6, 0),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_tree_classifiers(kind):
    vote, classes, bases = CLASSIFIERS[kind]
    options = {"classlabels_int64s": [7, 5, 9, 1, 2, 3][:classes], **forest("class", vote)}
    options |= {"base_values": floats(bases) or None, "outputs": 2}
    for transform in TRANSFORMS[: 4 if classes == 2 else 5]:
        node("TreeEnsembleClassifier", ODD[:6], post_transform=transform, **options).check()


def test_votes_for_both_of_two_classes_give_the_label_of_the_greater():
    trees = forest("class", lambda _: dict(enumerate(RANDOM.random(2))))
    case = node("TreeEnsembleClassifier", ODD, classlabels_int64s=[7, 5], outputs=2, **trees)
    _, scores = case.expected()
    case.check([np.int64([7, 5])[scores.argmax(1)], scores])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aggregate", range(4))
def test_the_ensemble_of_opset_5(aggregate, dtype):
    """Three full trees of three branches, with every mode."""
    inner = [[1, 0, 2], [4, 4, 6], [7, 8, 10]], [[2, 1, 3], [5, 5, 7], [8, 9, 11]]
    ensemble = functools.partial(
        node,
        "TreeEnsemble",
        dtype(np.where(COUNTS == 4, np.nan, COUNTS)),  # ONNX Runtime truncates for BRANCH_MEMBER
        version=5,
        tree_roots=[0, 3, 6],
        nodes_modes=tensor(np.uint8([6, 0, 1, 2, 3, 4, 5, 6, 0])),
        nodes_featureids=RANDOM.integers(4, size=9).tolist(),
        nodes_splits=tensor(dtype(RANDOM.choice(EDGES[1:-2], 9))),
        nodes_truenodeids=np.ravel(inner[0]).tolist(),
        nodes_falsenodeids=np.ravel(inner[1]).tolist(),
        nodes_trueleafs=[0, 1, 1] * 3,
        nodes_falseleafs=[0, 1, 1] * 3,
        nodes_missing_value_tracks_true=RANDOM.integers(2, size=9).tolist(),
        membership_values=tensor(dtype([2, -2, 0, 3, np.nan, 1, np.nan])),
        leaf_targetids=RANDOM.integers(2, size=12).tolist(),
        leaf_weights=tensor(dtype(normal(12))),
        n_targets=2,
        aggregate_function=aggregate,
    )
    # ONNX Runtime takes the number of SOFTMAX for LOGISTIC, and the reverse.
    expected = ensemble(post_transform=[0, 2, 1, 3][aggregate]).expected()
    ensemble(post_transform=aggregate).check(expected)


@functools.cache
def large_forest():
    """It is deep enough for walks to end early, and large enough for several chunks."""
    trees = forest("target", some_of(3), trees=43, depth=13, modes=MODES[:5])
    return node("TreeEnsembleRegressor", RANDOM.choice(EDGES, (70, 4)), n_targets=3, **trees)


@pytest.mark.slow
def test_compiled_models_match(device):
    for case in (large_forest(), classifier("RBF", [2, 1, 3], probabilities=True), FEATURES[-2]):
        case.check(backend=device.backend, pipeline=device.pipeline)


def test_tables_are_weights_and_travel_with_the_model():
    case = node("TreeEnsembleRegressor", ODD, n_targets=1, **forest("target", some_of(1), 30))
    model = case.load()
    assert len(str(model.lower(case.feeds).graph)) < 10_000
    (got,) = pickle.loads(pickle.dumps(model)).run({"x0": ODD[:1]}).values()
    np.testing.assert_allclose(got, case.expected()[0][:1], 1e-5)


def stump(**changes):
    trees = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [3] * 3}
    trees |= {"nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"], "nodes_values": [0.0] * 3}
    trees |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0], "n_targets": 1}
    trees |= {"target_treeids": [0], "target_nodeids": [1], "target_ids": [0]}
    return node("TreeEnsembleRegressor", X, target_weights=[1.0], **trees | changes)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (stump(nodes_truenodeids=[0, 0, 0]), ModelError, "cycle"),
        (stump(nodes_truenodeids=[5, 0, 0]), ModelError, "a node that it lacks"),
        (stump(target_ids=[1]), ModelError, "not among its 1"),
        (stump(nodes_featureids=[4] * 3), InputError, "need 5 features"),
        (stump(nodes_modes=["BRANCH", "LEAF", "LEAF"]), ModelError, "unknown mode"),
        (node("OneHotEncoder", COUNTS, cats_int64s=[0], zeros=0), InputError, "unknown category"),
        (node("ArrayFeatureExtractor", X, np.int64([-1])), InputError, "out of range"),
        (node("Scaler", X, offset=floats(3)), InputError, "one for each feature"),
        (node("LinearClassifier", X, classlabels_strings=["a"]), UnsupportedError, "as integers"),
    ],
)
def test_what_cannot_run_is_named(case, error, message):
    with pytest.raises(error, match=message):
        case.run()


def test_a_zip_map_is_refused_on_load_with_the_way_out():
    model = node("ZipMap", X, classlabels_int64s=[0, 1, 2, 3]).model
    pairs = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(pairs))
    with pytest.raises(UnsupportedError, match=r"ZipMap.*zipmap"):
        treadle.load(model)
