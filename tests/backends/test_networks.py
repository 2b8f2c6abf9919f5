"""A small network of each well-known family against ONNX Runtime."""

import functools
import logging

import onnxruntime
import pytest
from networks import NETWORKS, gpt2, llama, resnet, vit, whisper_encoder
from networks.transformers import HEADS, prompts
from targets import relative_error

import treadle
from treadle.ir import Fused, View

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_agrees(model, proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    (got,), (expected,) = model.run(feeds).values(), session.run(None, feeds)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert relative_error(got, expected) < 1e-5


@pytest.mark.parametrize("network", [n if n in (resnet, gpt2) else slow(n) for n in NETWORKS])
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


def lower(network, pipeline, remove=()):
    proto, feeds = network()
    return treadle.load(proto, pipeline={"extends": pipeline, "remove": [*remove]}).lower(feeds)


def launched(lowered):
    return [lowered.kernels[launch.kernel].ir for launch in lowered.plan.run]


@pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])
def test_a_resnet_converts_its_image_only_and_fuses_every_map(pipeline):
    lowered = lower(resnet, pipeline)
    labels = {kernel.label for kernel in launched(lowered)}
    assert labels - {"pad"} == {"convolution", "window", "reduce", "matmul"}
    groups = [node.body for node in lowered.graph.nodes if isinstance(node, Fused)]
    convolutions = [n for g in groups for n in g.nodes if isinstance(n, treadle.ops.Convolution)]
    assert all(node.channels_last for node in convolutions)
    sources = [node.source.node for node in convolutions]
    converted = [s.source.shape for s in sources if isinstance(s, View) and not s.is_reshape]
    assert converted == [(2, 3, 30, 38)]


@pytest.mark.parametrize("pipeline", ["default", slow("gpu-schedules")])
@pytest.mark.parametrize("network", [slow(vit), gpt2, slow(whisper_encoder), slow(llama)])
def test_no_buffer_of_a_transformer_holds_its_scores(network, pipeline):
    def scores(lowered):
        shapes = [b.shape for kernel in launched(lowered) for b in kernel.parameters]
        return [s for s in shapes if len(s) > 2 and s[-1] == s[-2] and s[-3] % HEADS == 0]

    assert scores(lower(network, pipeline, ["raise-attention"]))
    assert not scores(lower(network, pipeline))
