"""pyopencl's arrays stay in their own context, and are used on their own queue."""

import threading

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from onnx import parser
from targets import normal

import treadle
from treadle.plugins.opencl._backend import _working_devices
from treadle.plugins.opencl._device import OpenCLDevice

pytestmark = pytest.mark.backend("opencl")
X = normal(6, 10)
double = treadle.jit(lambda x: x * 2)
add = treadle.jit(lambda x, y: x + y)


@pytest.fixture(scope="module")
def context():
    return cl.Context([_working_devices()[0].handle])  # Intel's driver needs it held


@pytest.fixture(scope="module")
def queue(context):
    return cl.CommandQueue(context)


@pytest.fixture
def no_host(monkeypatch):
    """Treadle's ways to and from the host fail the test."""
    real = OpenCLDevice.finish
    monkeypatch.setattr(OpenCLDevice, "download", lambda *_: pytest.fail("downloaded"))
    monkeypatch.setattr(
        OpenCLDevice, "finish", lambda d, r: pytest.fail("fetched") if r else real(d, r)
    )


def on_device(queue, view, whole):
    """The same view of a copy of `whole`."""
    data, offset = cla.to_device(queue, whole).data, view.ctypes.data - whole.ctypes.data
    return cla.Array(queue, view.shape, view.dtype, data=data, offset=offset, strides=view.strides)


def test_they_come_out_as_they_went_in(queue, no_host):
    x = cla.to_device(queue, X)
    for times in range(1, 7):  # past the call at which launches get kernels of their own
        x = double(x)
        assert (type(x), x.queue) == (cla.Array, queue)
        np.testing.assert_array_equal(x.get(), X * 2**times, strict=True)
    bare = double(x.with_queue(None))
    assert (bare.queue, bare.context) == (None, queue.context)
    np.testing.assert_array_equal(bare.get(queue), X * 2**7)


@pytest.mark.parametrize("where", ["event", "queue", "other queue", "unordered queue"])
def test_a_call_waits_for_the_work_on_its_arguments(queue, where):
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    flags = unordered * (where == "unordered queue")
    writer = queue if where == "queue" else cl.CommandQueue(queue.context, properties=flags)
    x, y, source = (cla.to_device(queue, array) for array in (X, X * 0, X * 3))
    add(x, y)
    gate = cl.UserEvent(queue.context)
    written = cl.enqueue_copy(writer, y.data, source.data, wait_for=[gate])
    if where == "event":
        writer.flush()
        y.add_event(written)
    else:
        y = y.with_queue(writer)
    opener = threading.Timer(0.05, gate.set_status, [cl.command_execution_status.COMPLETE])
    opener.start()
    result = add(x.with_queue(writer) if flags else x, y)
    opener.join()
    np.testing.assert_array_equal(result.get(), X + X * 3)


def test_what_cannot_run_together_is_refused(queue):
    context = cl.Context([queue.device])
    x, other = cla.to_device(queue, X), cl.CommandQueue(context)
    with pytest.raises(treadle.InputError, match=r"'x' is a pyopencl.Array on opencl:0@\d+, but"):
        add(x, cla.to_device(other, X))
    with pytest.raises(treadle.InputError, match="are on opencl:0, but backend chooses cpu"):
        treadle.jit(np.negative, backend="cpu")(x)
    np.testing.assert_array_equal(add(X, x).get(), X + X)
    named = treadle.jit(lambda x: x * 2, backend="opencl")
    np.testing.assert_array_equal(named(x).get(), X * 2)


@pytest.mark.slow
def test_any_offset_strides_byte_order_and_alignment(queue, no_host):
    swapped, packed = X.astype(">f4"), np.zeros(60, "u1,f4")
    packed["f1"] = X.ravel()
    views = [(X[1:], X), (X.T, X), (X[::-2, 1::3], X), (X[:0], X), (swapped, swapped)]
    for view, whole in [*views, (packed["f1"], packed.view(np.uint8))]:
        got = treadle.jit(lambda x: x * 2)(on_device(queue, view, whole))
        np.testing.assert_array_equal(got.get(), view * 2, strict=True)


@pytest.mark.slow
def test_a_model_runs_where_its_feeds_are(queue):
    model = treadle.load(
        parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (int64[2] rows) => (float[2] y) <float[3] table = {5, 6, 7}>
        { y = Gather(table, rows) }""")
    )
    rows = cla.to_device(queue, np.array([9, 2, 0]))
    y = model.run({"rows": rows[1:]})["y"]
    assert (type(y), y.get().tolist()) == (cla.Array, [7, 5])
    with pytest.raises(treadle.InputError, match="index 9, from input 'rows'"):
        model.run({"rows": rows[::2]})
    assert model.run({"rows": np.array([1, 1])})["y"].tolist() == [6, 6]


@pytest.mark.slow
def test_a_write_reaches_the_array_on_its_device(queue, no_host):
    def accumulate(x, y):
        x += y

    compiled = treadle.jit(accumulate)
    for dtype, written, read in [
        ("=f4", np.s_[1:3], np.s_[4:]),
        (">f4", np.s_[::-1, ::2], np.s_[:, 1::2]),
    ]:
        x, expected = cla.to_device(queue, X.astype(dtype)), X.astype(dtype)
        compiled(x[written], x[read])
        accumulate(expected[written], expected[read])
        np.testing.assert_array_equal(x.get(), expected)
    x = cla.to_device(queue, X)
    with pytest.raises(treadle.InputError, match="overlaps argument 'y'"):
        compiled(x[1:3], x[2:4])


def test_a_captured_one_is_refused(queue):
    table = cla.to_device(queue, X)
    with pytest.raises(treadle.UnsupportedError, match="Pass it as an argument"):
        treadle.jit(lambda x: x + table)(table)
