"""Models whose sizes change from call to call: how often they compile, and what they move."""

import pickle

import numpy as np
import onnxruntime
import pytest
from decoder import DEPTH, GROUPS, cache_names, decoder, generate
from encoder import Builder, encoder, feeds
from targets import normal, relative_error

import treadle
from treadle import InputError
from treadle.runtime._selection import select_device

TOKENS = 64


@pytest.fixture
def transfers(device, monkeypatch):
    """The sizes in bytes of the host arrays that the device has been given to read or to fill."""
    sizes, kind = [], type(select_device(device.backend))

    def watching(method):
        def watched(self, *arguments, **keywords):
            sizes.append(arguments[-1].nbytes)
            return method(self, *arguments, **keywords)

        return watched

    for name in ("mirror", "download"):
        monkeypatch.setattr(kind, name, watching(getattr(kind, name)))
    return sizes


def oracle(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda given: session.run(None, given)


@pytest.mark.slow
def test_a_decoder_generates_with_its_cache_on_the_device(device, compiles, transfers):
    proto, prompt = decoder(), [[3, 1, 4, 1, 5]]
    model, moved = treadle.load(proto, **device.options()), []

    def run(given):
        transfers.clear()
        outputs = model.run(given, keep_on_device=cache_names(2, "present"))
        on_host = [a for a in (*given.values(), *outputs.values()) if isinstance(a, np.ndarray)]
        moved.append(sum(transfers) - sum(array.nbytes for array in on_host))
        return outputs.values()

    steps = list(generate(run, prompt, TOKENS))
    assert compiles() <= 2
    # Once both programs have their weights, only the error word travels beside the host's arrays.
    assert max(moved[2:]) <= 8
    # Each side feeds on its own tokens, and no later call may have changed an earlier cache.
    expected = generate(oracle(proto), prompt, TOKENS)
    for (logits, cache), (true_logits, true_cache) in zip(steps, expected, strict=True):
        assert relative_error(logits, true_logits) < 1e-5
        assert logits[0, -1].argmax() == true_logits[0, -1].argmax()
        for kept, true in zip(cache, true_cache, strict=True):
            assert isinstance(kept, treadle.DeviceArray)
            assert relative_error(treadle.to_numpy(kept), true) < 1e-5
    assert cache[0].shape == (1, GROUPS, len(prompt[0]) + TOKENS - 1, DEPTH)


@pytest.mark.parametrize("table_mask", [False, True])
def test_one_program_serves_a_decoders_prompts_and_steps(compiles, table_mask):
    proto = decoder(table_mask=table_mask)
    model = treadle.load(proto, backend="reference", dynamic=True)
    for prompt in ([[7]], [[3, 1, 4], [1, 5, 9]]):
        steps = generate(lambda given: model.run(given).values(), prompt, 3)
        for (got, _), (true, _) in zip(steps, generate(oracle(proto), prompt, 3), strict=True):
            assert relative_error(got, true) < 1e-5
    assert compiles() == 1


def check_encoder(model, run, batch, length):
    (got,) = model.run(given := feeds(batch, length)).values()
    assert got.shape == (batch, length, 48)
    if got.size:
        assert relative_error(got, *run(given)) < 1e-5


@pytest.mark.slow
def test_one_program_serves_an_encoder_at_every_batch_and_length(device, compiles):
    proto = encoder()
    model, run = treadle.load(proto, **device.options(), dynamic=True), oracle(proto)
    for shape in [(2, 19), (1, 1), (0, 5), (2, 0), (0, 0), (4, 1), (1, 80), (3, 70)]:
        check_encoder(model, run, *shape)
    assert compiles() == 1


@pytest.mark.parametrize("first", [(1, 1), (3, 3), (0, 0), (1, 80)])
def test_the_first_call_leaves_no_trace_in_a_symbolic_program(compiles, first):
    proto = encoder(layers=1)
    model, run = treadle.load(proto, backend="reference", dynamic=True), oracle(proto)
    for shape in [first, (2, 19), (1, 1), (0, 0), (5, 80)]:
        check_encoder(model, run, *shape)
    assert compiles() == 1


def test_a_kept_output_is_fetched_as_a_copy_and_may_be_empty(device):
    b = Builder()
    model = treadle.load(b.model(b.Neg(b.input("x", ["n", 3]), output="y")), **device.options())
    for x in (normal(5, 3), normal(0, 3)):
        kept = model.run({"x": x}, keep_on_device=["y"])["y"]
        assert (kept.shape, kept.dtype) == (x.shape, x.dtype)
        treadle.to_numpy(kept)[...] = 0
        np.testing.assert_array_equal(np.asarray(kept), -x, strict=True)
        np.testing.assert_array_equal(model.run({"x": kept})["y"], x, strict=True)


def test_a_kept_output_is_refused_where_it_cannot_serve():
    b, x = Builder(), normal(3)
    proto = b.model(b.Neg(b.input("x", [3]), output="y"), b.Abs("x", output="z"))
    model = treadle.load(proto, backend="reference")
    kept = model.run({"x": x}, keep_on_device=["y"])["y"]
    with pytest.raises(InputError, match="are on reference, but backend chooses cpu"):
        treadle.load(proto, backend="cpu").run({"x": kept})
    with pytest.raises(InputError, match="'y', which is not among outputs"):
        model.run({"x": x}, outputs=["z"], keep_on_device=["y"])
    with pytest.raises(InputError, match="cannot be pickled"):
        pickle.dumps(kept)
    with pytest.raises(InputError, match=r"takes one array, .* not a 'dict'"):
        treadle.to_numpy({"y": kept})
