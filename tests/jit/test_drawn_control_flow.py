"""Hypothesis draws functions with nested loops, branches, early exits and aliased writes."""

import itertools
import linecache
import logging

import numpy as np
import pytest
from beside_python import assert_same
from hypothesis import HealthCheck, event, given, note, settings
from hypothesis import strategies as st

import treadle

LENGTH = 20  # above the trips that are unrolled
ARRAYS, SCALARS = ("a", "b", "c"), ("p", "q", "r")
NAMES = itertools.count()


class Writer:
    """Writes the lines of one function. Everything is an integer, so results must be equal."""

    def __init__(self, draw):
        self.draw, self.lines, self.counters, self.loops, self.in_loop = draw, [], [], 0, False

    def one(self, *options):
        """Functions are called, so that only the chosen one draws."""
        chosen = self.draw(st.sampled_from(options))
        return chosen() if callable(chosen) else chosen

    def index(self):
        counted = [f"{k}{shift}" for k in self.counters for shift in ("", " - 1", " // 2")]
        return self.one("0", "-1", "7", *counted, lambda: f"{self.one(*SCALARS)} % {LENGTH}")

    def number(self, depth=2):
        def element():
            return f"{self.one(*ARRAYS, 'm[3]', lambda: f'm[{self.index()}]')}[{self.index()}]"

        def smaller():
            return self.number(depth - 1)

        leaves = ("1", "3", *SCALARS, *self.counters, element, element)
        if not depth:
            return self.one(*leaves)
        return self.one(
            *leaves,
            lambda: f"({smaller()} {self.one('+', '-', '^', '* 3 +')} {smaller()}) % 101",
            lambda: f"{self.one('min', 'max')}({smaller()}, {smaller()})",
            lambda: f"({smaller()} if {self.test(depth - 1)} else {smaller()})",
            lambda: f"{self.one(*ARRAYS)}[{self.index()} : {self.index()}].sum() % 7",
            lambda: f"int({smaller()})",
            lambda: f"helper({self.one(*ARRAYS)}, {smaller()})",
        )

    def test(self, depth=1):
        def compare():
            return f"{self.number(depth)} {self.one('<', '>=', '% 3 ==')} {self.number(0)}"

        if not depth:
            return compare()
        return self.one(
            compare,
            compare,
            lambda: f"({self.test(0)} {self.one('and', 'or', 'and not')} {self.test(0)})",
            lambda: f"2 < {self.number(0)} <= {self.number(0)}",
        )

    def simple(self):
        first, second = self.draw(st.permutations(ARRAYS))[:2]
        return self.one(
            lambda: f"{self.one(*SCALARS)} = {self.number()}",
            lambda: f"{self.one(*SCALARS)} += {self.number(0)} % 3",
            lambda: f"{first}[{self.index()}] {self.one('=', '+=')} {self.number()}",
            lambda: f"m[{self.index()}, {self.index()}] = {self.number()}",
            lambda: f"{first}[{self.index()} :] ^= {self.number(0)}",
            lambda: f"m[{self.index()}], m[0] = {first}, m[{self.index()}]",
            lambda: f"row = m[:, {self.index()}]; row += {first} % 5",
            lambda: f"seen.append({self.number(1)})",
            f"{first}[1:] = ({self.one(first, second)}[:-1] + {first}[1:]) % 13",
            f"{first}, {second} = {second}, {first}",
            lambda: f"{first} = {self.one(f'{second}.copy()', f'{first} % 9 + 1', second)}",
        )

    def block(self, indent, depth):
        for _ in range(self.draw(st.integers(1, 3))):
            kind = self.one("simple", *["if", "jump", "loop"] * (depth > 0))
            if kind == "loop" and self.loops < 2:
                self.loop(indent, depth)
            elif kind in ("if", "jump"):
                self.lines.append(f"{indent}if {self.test()}:")
                if kind == "if" or self.one(True, False):
                    self.block(indent + "    ", depth - 1)
                if kind == "jump":
                    jumps = ["break", "continue"] * self.in_loop
                    self.lines.append(f"{indent}    {self.one('return p, q, r, a.sum()', *jumps)}")
                if self.one(False, True):
                    self.lines.append(f"{indent}else:")
                    self.block(indent + "    ", depth - 1)
            else:
                self.lines.append(indent + self.simple())

    def loop(self, indent, depth):
        k, before = "ij"[self.loops], (self.counters, self.in_loop)
        head = self.one(
            f"for {k} in range({LENGTH}):",
            f"for {k} in range({LENGTH - 1}, 0, -1):",
            f"for {k} in range(3):",
            lambda: f"for {k} in range({self.index()} if p else 2):",
            lambda: f"for {k} in range({self.one('1', *self.counters)}, {self.index()}):",
            lambda: f"for {k}, r in enumerate({self.one(*ARRAYS)}):",
            lambda: f"{k} = 0\n{indent}while {k} < 18 and {self.test(0)}:\n{indent}    {k} += 1",
        )
        self.lines.append(indent + head)
        self.counters, self.in_loop, self.loops = [*self.counters, k], True, self.loops + 1
        self.block(indent + "    ", depth - 1)
        (self.counters, self.in_loop), self.loops = before, self.loops - 1
        if self.one(False, False, True):
            self.lines += [f"{indent}else:", f"{indent}    {self.simple()}"]


@st.composite
def sources(draw):
    writer = Writer(draw)
    writer.block("    ", 1)
    writer.loop("    ", 4)
    writer.block("    ", 1)
    return "\n".join(
        [
            "def helper(x, limit):",
            "    if x[1] > limit:",
            "        return x[2]",
            "    return 4",
            "def function(a, b, m):",
            "    p, q, r, c, seen = 0, a[0], int(b[0]), a + b, []",
            *writer.lines,
            "    return p, q, r, c.sum() + 2 * a.sum() + np.array(seen, int).sum()\n",
        ]
    )


def check(source, seed, **options):
    note(source)
    name = f"<drawn {next(NAMES)}>"
    linecache.cache[name] = (0, None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), scope := {"np": np})
    compiled = treadle.jit(scope["function"], **options)
    for k in range(2):
        random = np.random.default_rng(seed + k)
        theirs = [random.integers(0, 12, shape) for shape in (LENGTH, LENGTH, (LENGTH, LENGTH))]
        ours = [array.copy() for array in theirs]
        try:
            got = compiled(*ours)
        except treadle.UnsupportedError as refusal:
            if "two names for the same memory" not in str(refusal):
                raise
            event("refused")
            return
        assert_same((got, ours), (scope["function"](*theirs), theirs))


def drawn(examples):
    def decorate(test):
        quiet = list(HealthCheck)
        options = {
            "deadline": None,
            "derandomize": True,
            "database": None,
            "suppress_health_check": quiet,
        }
        return settings(max_examples=examples, **options)(
            given(sources(), st.integers(0, 99))(test)
        )

    return decorate


@pytest.fixture(autouse=True)
def never_runs_in_python(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]


@drawn(6)
def test_the_traces_agree_with_python(source, seed):
    check(source, seed, backend="reference", pipeline="minimal")


@pytest.mark.slow
@drawn(12)
def test_the_kernels_agree_with_python(source, seed):
    check(source, seed)


@pytest.mark.long
@drawn(1000)
def test_many_more_agree(source, seed):
    check(source, seed)
