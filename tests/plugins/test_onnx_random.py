"""ONNX's random ops: their distributions, their seeds, and the generator's known answers."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from encoder import Builder
from onnx import helper

import treadle
from treadle import InputError, ops
from treadle.ir import DType, Graph, Input, TensorType

COUNT = 40_000  # so a mean is within 0.02 standard deviations, by four standard errors


def load(op, *operands, backend="reference", seed=1, **attributes):
    b = Builder(18)
    model = b.model(getattr(b, op)(*operands, **attributes))
    return treadle.load(model, backend=backend, seed=seed)


def draw(model):
    (result,) = model.run({}).values()
    return result


def test_every_backend_gives_the_known_answer_of_philox(device):
    """The answer is Random123's, for a key and a counter of zeros."""
    word = Input(TensorType(DType.UINT64, ())).output()
    graph = Graph((word,), ops.random_bits(word, word, [37]))
    zero = np.zeros((), np.uint64)
    low, high = treadle.compile(graph, backend=device.backend, pipeline=device.pipeline)(zero)
    assert (low[0], high[0]) == (0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C)
    np.testing.assert_array_equal([low, high], treadle.compile(graph, backend="reference")(zero))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "mean", "deviation"),
    [
        ("RandomUniform", [], {"shape": [COUNT], "low": 2.0, "high": 5.0}, 3.5, 0.75**0.5),
        ("RandomNormal", [], {"shape": [COUNT], "mean": 3.0, "scale": 2.0, "dtype": 11}, 3, 2),
        ("RandomUniformLike", [np.zeros(COUNT, np.float16)], {}, 0.5, 12**-0.5),
        ("RandomNormalLike", [np.zeros(COUNT, np.int32)], {"dtype": 1}, 0, 1),
        ("Bernoulli", [np.full(COUNT, 0.2, np.float32)], {}, 0.2, 0.4),
        ("Multinomial", [np.float32([[0, -np.inf, np.log(4)]])], {"sample_size": COUNT}, 1.6, 0.8),
        ("Dropout", [np.ones(COUNT, "f"), np.array(0.2, "f"), np.array(True)], {}, 1, 0.5),
    ],
)
def test_distributions(op, operands, attributes, mean, deviation):
    numbers = draw(load(op, *operands, **attributes)).astype(np.float64).ravel()
    assert abs(numbers.mean() - mean) < 0.02 * deviation
    assert abs(numbers.std() - deviation) < 0.02 * deviation
    assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 0.02


def test_a_seed_fixes_the_sequence_of_calls():
    def calls(model):
        return [tuple(draw(model)) for _ in range(3)]

    model = load("RandomUniform", shape=[4])
    first = calls(model)
    assert len(set(first)) == 3
    assert calls(pickle.loads(pickle.dumps(model))) == first
    assert calls(load("RandomUniform", shape=[4], backend="cpu")) == first
    others = [calls(load("RandomUniform", shape=[4], seed=seed)) for seed in (2, None, None)]
    assert len({*first, *others[0], *others[1], *others[2]}) == 12
    with pytest.raises(InputError, match="seed must be"):
        load("RandomUniform", shape=[4], seed=-1)


def test_a_nodes_own_seed_counts_in_place_of_the_models():
    b = Builder(18)
    proto = b.model(*(b.RandomUniform(shape=[4], **own) for own in ({"seed": 5.0}, {}, {})))
    first, second = ([*treadle.load(proto, backend="reference").run({}).values()] for _ in "ab")
    np.testing.assert_array_equal(first[0], second[0])
    assert len({tuple(numbers) for numbers in first + second}) == 5


def test_threads_never_share_a_call():
    model = load("RandomUniform", shape=[4])
    with ThreadPoolExecutor(4) as pool:
        assert len({*pool.map(lambda _: tuple(draw(model)), range(20))}) == 20


def test_each_trip_of_a_loop_draws_anew():
    info = helper.make_empty_tensor_value_info
    nodes = [helper.make_node("RandomUniform", [], ["row"], shape=[4], seed=3.0)]
    body = helper.make_graph(nodes, "body", [info("i"), info("go")], [info("go"), info("row")])
    b = Builder(18)
    proto = b.model(b.Loop(b.input("n", [], np.int64), "", body=body))
    proto.graph.output[0].ClearField("type")
    (rows,) = treadle.load(proto, backend="reference").run({"n": np.array(9)}).values()
    assert len(np.unique(rows)) == 36
