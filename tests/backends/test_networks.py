"""A small network of each well-known family against ONNX Runtime."""

import logging

import onnxruntime
import pytest
from networks import NETWORKS, llama
from networks.transformers import prompts
from targets import relative_error

import treadle


def assert_agrees(model, proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    (got,), (expected,) = model.run(feeds).values(), session.run(None, feeds)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert relative_error(got, expected) < 1e-5


@pytest.mark.parametrize("network", NETWORKS)
def test_agrees_with_onnx_runtime(target, network):
    proto, feeds = network()
    model = treadle.load(proto, **target.options())
    if target.runs:
        assert_agrees(model, proto, feeds)
    else:
        assert {kernel.binary[:4] for kernel in model.lower(feeds).kernels} == {b"\x7fELF"}


@pytest.mark.slow
def test_one_program_serves_a_decoder_at_any_batch_and_length(device, caplog):
    proto, feeds = llama()
    model = treadle.load(proto, **device.options(), dynamic=True)
    model.compile(feeds)
    with caplog.at_level(logging.INFO, "treadle"):
        for batch, length in [(2, 35), (1, 1), (3, 70)]:
            assert_agrees(model, proto, prompts(batch, length))
    assert not caplog.records
