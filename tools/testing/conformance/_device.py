"""The `Device` contract, method by method, with no runtime in between."""

import os
import signal
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np
import pytest

from treadle import BackendError
from treadle.ir import (
    Access,
    Array,
    Buffer,
    DType,
    IndexValue,
    Kernel,
    KernelBuilder,
    NameSupply,
    Size,
    Traits,
    below,
    ceil_div,
)
from treadle.pipeline import digest
from treadle.runtime import Call, Device
from treadle.runtime._compiling._lowered import build_module
from treadle.runtime._compiling._program import module_source
from treadle.runtime._selection import select_device
from treadle.testing.conformance._target import Target

_THREADS = 8


def _kernels() -> list[Kernel]:
    """`y = 2 * x + n`, and `y = x[x]`, which takes the error word. Both run on `n` int32s."""
    kernels = []
    for gathers in (False, True):
        k, n = KernelBuilder("*/ größe"), Size("threadIdx")
        x, y = Buffer(DType.INT32, (n,), label="float"), k.output(DType.INT32, [n], "a.b")
        i = k.group(ceil_div(n, _THREADS)) * _THREADS + k.thread(_THREADS)
        value = k.load(Access(x, (i,), inside := below(i, n)))
        if gathers:
            value = k.load(x[k.index(value, n, inside)])
        else:
            value = value * 2 + IndexValue(n).cast(DType.INT32)
        k.store(Access(y, (i,), inside), value)
        kernels.append(k.finish())
    return kernels


def _functions(device: Device) -> Sequence[Any]:
    """They are loaded in another order than that of their module."""
    if device.runs_ir:
        return _kernels()
    names = NameSupply()
    sources = [device.emit(kernel, names) for kernel in _kernels()]
    binary = build_module(device, module_source(sources))
    return device.load(binary, [source.name for source in sources[::-1]])[::-1]


def _call(function: Any, slots: tuple[int, ...], n: int) -> Call:
    return Call(function, slots, (n,), ceil_div(n, _THREADS), _THREADS)


def _twice(device: Device, function: Any, x: Array) -> Array:
    """Two launches, through memory that is not the host's, and past a slot that none uses."""
    y, n = np.zeros_like(x), len(x)
    scratch, result = device.allocate(x.nbytes), device.mirror(y, filled=False)
    memory = [result, None, device.mirror(x, filled=True), scratch]
    device.launcher([_call(function, (2, 3), n), _call(function, (3, 0), n)], 2)(memory)
    device.finish([(result, y)])
    return y


class DeviceTests:
    def test_the_device_describes_itself(self, target: Target) -> None:
        device = target.device
        assert select_device(device.name).name == device.name
        assert device.description.strip()
        assert isinstance(device.traits, Traits)
        assert digest((device.traits, device.emit_options)) == digest(
            (target.device.traits, target.device.emit_options)
        )
        assert device.traits.vector_bytes.bit_count() == 1
        if target.runs:
            device.require_hardware()

    def test_an_unknown_device_is_refused(self, target: Target) -> None:
        with pytest.raises(BackendError):
            select_device(f"{target.backend.partition(':')[0]}:no such device")

    def test_source_depends_on_structure_alone(self, machine: Device) -> None:
        def emitted(kernels: Sequence[Kernel]) -> list[Any]:
            names = NameSupply()
            return [machine.emit(kernel, names) for kernel in kernels]

        sources = emitted(_kernels() * 2)
        assert len({source.name for source in sources}) == 4, "take names from the name supply"
        assert sources == emitted(_kernels() * 2)
        if not machine.runs_ir:  # an interpreter's source is for people, and is never built
            assert sources == emitted([attrs.evolve(k, label="other") for k in _kernels() * 2])
            for label in ("größe", "a.b"):
                assert label not in module_source(sources)

    def test_threads_may_build_at_once_and_bad_source_is_an_error(self, machine: Device) -> None:
        if machine.runs_ir:
            pytest.skip("it builds nothing")
        assert isinstance(machine.toolchain(), str)
        assert machine.toolchain() == select_device(machine.name).toolchain() != ""
        source = module_source([machine.emit(_kernels()[0], NameSupply())])
        with ThreadPoolExecutor(2) as pool:
            good, bad = (pool.submit(machine.build, text) for text in (source, "} no source ("))
        assert isinstance(good.result(), bytes)
        assert isinstance(bad.exception(), BackendError)

    def test_launches_run_in_order_with_their_own_sizes(self, machine: Device) -> None:
        function = _functions(machine)[0]
        for n in (21, 1, 300):
            x = np.arange(n, dtype=np.int32)
            x.flags.writeable = False
            np.testing.assert_array_equal(_twice(machine, function, x), 4 * x + 3 * n)

    def test_a_launcher_serves_any_memory_and_sets_the_error_word(self, machine: Device) -> None:
        launch = machine.launcher([_call(_functions(machine)[1], (0, 1, 2), 3)], 1)
        for rows, fails in (([2, 0, -2], False), ([0, 3, 1], True), ([1, 1, 0], False)):
            arrays: list[Array] = [
                np.array(rows, np.int32),
                np.zeros(3, np.int32),
                np.zeros(1, np.int64),
            ]
            memory = [machine.mirror(array, filled=k != 1) for k, array in enumerate(arrays)]
            launch(memory)
            machine.finish(list(zip(memory[1:], arrays[1:], strict=True)))
            assert arrays[2][0] == 4 * fails, "the word is 0, or the axis's extent plus 1"
            assert fails or arrays[1].tolist() == arrays[0][rows].tolist()

    def test_a_bound_launcher_keeps_some_memory_and_is_given_the_rest(
        self, machine: Device
    ) -> None:
        function = _functions(machine)[0]
        calls = [_call(function, (2, 3), 21), _call(function, (3, 0), 21)]
        launch = machine.bind(calls, 2, [None, None, None, machine.allocate(84)], slots=[2, 0])
        for start in range(6):  # a device may set up more for a launcher that is used often
            x, y = np.arange(start, start + 21, dtype=np.int32), np.zeros(21, np.int32)
            launch(given := [machine.mirror(x, filled=True), machine.mirror(y, filled=False)])
            machine.finish([(given[1], y)])
            np.testing.assert_array_equal(y, 4 * x + 63)

    def test_the_start_of_allocated_memory_can_be_downloaded(self, machine: Device) -> None:
        x, start = np.arange(9, dtype=np.int32), np.zeros(8, np.int32)
        memory = [machine.mirror(x, filled=True), machine.allocate(1000)]
        machine.launcher([_call(_functions(machine)[0], (0, 1), 9)], 1)(memory)
        machine.finish([])
        machine.download(memory[1], start[:5].view(np.uint8))
        assert start.tolist() == [9, 11, 13, 15, 17, 0, 0, 0]

    def test_memory_and_launches_may_be_empty(self, machine: Device) -> None:
        x, nothing = np.arange(3, dtype=np.int32), np.zeros((0, 3), np.float32)
        memory = [machine.allocate(0), *(machine.mirror(nothing, filled=f) for f in (True, False))]
        machine.launcher([], 1)([*memory, kept := machine.mirror(x, filled=True)])
        machine.finish([(memory[2], nothing), (kept, x)])
        assert x.tolist() == [0, 1, 2]

    def test_it_survives_a_fork_if_it_says_so(self, machine: Device) -> None:
        if not machine.survives_fork:
            pytest.skip("it does not say so")
        function, x = _functions(machine)[0], np.arange(300, dtype=np.int32)
        expected = _twice(machine, function, x)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about the threads of idle pools
            child = os.fork()
        if not child:
            status = 1
            try:
                signal.alarm(60)  # a pool whose threads are gone would wait for ever
                status = int((_twice(machine, function, x) != expected).any())
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
