"""Exported C runs loops and branches, and gives outputs whose shapes the data decides."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from control_graphs import graph_of, recurrence, row, total
from targets import normal

import treadle
from treadle import ops
from treadle.cli import main
from treadle.ir import Gather, Op, format_graph, staged

STRICT = ["-Wall", "-Wextra", "-Werror"]
FLAGS = [
    pytest.param([], id="plain"),
    pytest.param(["-fsanitize=address,undefined"], id="sanitized", marks=pytest.mark.slow),
]


def run_in_c(folder, program, calls, flags, *options):
    """For each call of sizes and arrays, its outputs, or else its status and message."""
    for k, array in enumerate(calls[0][1]):
        np.save(folder / f"{k}.npy", array)
    inputs = [f"--input={k}={folder}/{k}.npy" for k in range(len(calls[0][1]))]
    words = ["export", str(program), "-o", str(folder), "--name=m", "--json", *inputs, *options]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    shutil.copy(Path(__file__).with_name("allocating.c"), folder / "main.c")
    subprocess.run([*shlex.split(report["build"]), *STRICT, *flags], cwd=folder, check=True)
    for number, (sizes, arrays) in enumerate(calls):
        np.int64(sizes).tofile(folder / f"{number}.sizes0")
        for k, array in enumerate(arrays):
            array.tofile(folder / f"{number}.in{k}")
    environment = {**os.environ, "ASAN_OPTIONS": "allocator_may_return_null=1"}
    command = ["./a.out", *map(str, range(len(calls)))]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done
    assert "runtime error" not in done.stderr

    def outputs(number, line):
        types = (word.split(",") for word in line.split()[1:])
        return [
            np.fromfile(folder / f"{number}.out{k}", dtype).reshape([*map(int, shape)])
            for k, (dtype, *shape) in enumerate(types)
        ]

    lines = enumerate(done.stdout.splitlines())
    return report, [outputs(k, line) if line[0] == "0" else line for k, line in lines]


def saved(folder, graph):
    (path := folder / "m.tir").write_text(format_graph(staged(graph)))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS)
def test_a_recurrence_of_any_length_has_the_bits_of_the_cpu_backend(tmp_path, flags):
    w = normal(256, 256) / 16
    calls = [([n], [normal(n, 50, 256), w]) for n in (5, 0, 1, 12)]
    path = saved(tmp_path, graph_of(recurrence, *calls[0][1], open_rows=True))
    _, found = run_in_c(tmp_path, path, calls, flags, "--dynamic")
    model = treadle.load(path, backend="cpu", dynamic=True)
    for (_, (x, _)), outputs in zip(calls, found, strict=True):
        expected = model.run({"0": x, "1": w}).values()
        for got, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def growing(count, places):
    def step(t, grown):
        (item,) = ops.cond(
            ops.equal(ops.bitwise_and(row(places, t), 1), 0),
            lambda: [ops.reshape(Gather(places, row(places, t), 0).output(), [1])],
            lambda: [places],
        )
        return [ops.concatenate([grown, item], 0)]

    (grown,) = ops.loop(step, [ops.arange(ops.run_time_size(count))], trips=3)
    return grown, ops.elementwise(Op.NEG, total(grown))


@pytest.mark.parametrize("flags", FLAGS)
def test_the_data_decides_shapes_and_a_failed_call_leaves_the_model_good(tmp_path, flags):
    places = np.array([2, 1, 0])
    given = [(2, places), (-1, places), (2**45, places), (2**62, places), (1, places * 4)]
    calls = [([], [np.array(count), p]) for count, p in [*given, (0, places * 0)]]
    path = saved(tmp_path, graph_of(growing, *calls[0][1]))
    report, (first, *failed, last) = run_in_c(tmp_path, path, calls, flags)
    assert [port["shape"] for port in report["outputs"]] == [["?"], []]
    assert [array.tolist() for array in first] == [[0, 1, 0, 2, 1, 0, 2], -6]
    assert [array.tolist() for array in last] == [[0, 0, 0], 0]
    assert failed == [
        "8 a size that the data decides is negative",
        f"6 cannot allocate {2**48} bytes",
        "4 the sizes are too large",
        "5 an index is out of range for an axis of length 3",
    ]
