"""Python's variables cannot follow a kernel's branches and loops, so such uses are refused."""

import collections
import contextlib
import dataclasses
import itertools
import textwrap
import types

import numpy as np
import pytest

import treadle
from treadle import IRError
from treadle.ir import DType, Literal, Op, Reducer, apply, below, substitute


@dataclasses.dataclass(slots=True)
class Box:
    value: object = 0

    def add(self, value):
        self.value = self.value + value


def run(body):
    """The body runs in each of four threads `i`, with `v = x[i]`, on `[1, 2, 3, 4]`."""
    opening = "def write(k, x):\n y, i = k.output(x.dtype, [4]), k.thread(4)\n v = k.load(x[i])\n"
    names = {
        **{module.__name__: module for module in (collections, contextlib, itertools, types)},
        **{"Box": Box, "Op": Op, "apply": apply, "below": below, "substitute": substitute},
        "DType": DType,
        "np": np,
        "shared": 0,
    }
    source = opening + textwrap.indent(textwrap.dedent(body), " ") + "\n return y"
    exec(compile(source, "user.py", "exec"), names)
    function = treadle.kernel(names["write"])
    try:
        return treadle.jit(function, backend="reference")(np.arange(1.0, 5)).tolist()
    finally:
        assert type(names["shared"]) is int


# How a variable is made, how it is changed, and how it is read.
VARIABLES = [
    ("a = v", "a = a * 2", "a"),
    ("a = 0", "a += 1", "a"),
    ("a = [0.5] * 2000", "a[1500] += 1", "a[1500]"),
    ("a = i", "a = (a + 1) % 4", "k.load(x[a])"),
    ("a, b = v, -v", "a, b = b, a", "a"),
    ("a = False", "a = True", "1 if a else 2"),
    ("a = False", "a = True", "1 if a is False else 2"),
    ("a = None", "a = v", "1 if a is not None else 2"),
    ("a = v", "a = None", "1 if a is not None else 2"),
    ("a = [v, 0]", "a[1] = a[1] + v", "a[1]"),
    ("a = ([[0]],)", "a[0][0][0] += 1", "a[0][0][0]"),
    ("a = []", "a.append(v)", "len(a)"),
    ("a = {}", "a['t'] = a.get('t', 0) + v", "a.get('t', 0)"),
    ("a = {}", "a['t'] = 1", "1 if 't' in a else 2"),
    ("a = {y: 0}", "a[y] += v", "a[y]"),
    ("a = collections.Counter()", "a['t'] += 1", "a['t']"),
    ("a = set()", "a.add(1)", "len(a)"),
    ("a = np.zeros(2)", "a[0] += 1", "a[0]"),
    ("a = itertools.count()", "next(a)", "next(a)"),
    ("a = zip(range(9))", "next(a)", "next(a)[0]"),
    ("a = (n for n in range(9))", "next(a)", "next(a)"),
    ("a = Box()", "a.add(v)", "a.value"),
    ("a = types.SimpleNamespace(t=0)", "a.t += v", "a.t"),
    ("class A: t = 0", "A.t += 1", "A.t"),
    ("class A: t = 0\na = A()", "a.t += 1", "a.t"),
    ("a = 0\ndef bump():\n nonlocal a\n a += v", "bump()", "a"),
    ("def bump(n, t=[0]):\n t[0] += n\n return t[0]", "bump(1)", "bump(0)"),
    ("global shared", "shared += 1", "shared"),
]


@pytest.mark.parametrize(("make", "change", "read"), VARIABLES)
def test_a_variable_that_a_block_changes_cannot_be_read_later(make, change, read):
    for block in ("k.when(v > 2)", "k.loop(3)"):
        with pytest.raises(IRError, match="'private' buffer"):
            run(f"{make}\nwith {block}:\n {change}\nk.store(y[i], {read})")
    with pytest.raises(IRError, match="'private' buffer"):
        run(f"{make}\nwith k.loop(3):\n k.store(y[i], {read})\n {change}")


def test_the_refusal_names_the_variable_its_block_and_the_line_that_reads_it():
    with pytest.raises(IRError, match=r"user.py:6: 'v' is changed in the 'when' of line 4, and it"):
        run("with k.when(v > 2):\n v = v * 0\nk.store(y[i], v)")
    with pytest.raises(IRError, match=r"user.py:6: 'total' .* 'loop' of line 5, and its next"):
        run("total = 0\nwith k.loop(4) as j:\n total += k.load(x[j])\n k.store(y[j], total)")


REFUSED = {
    "in a helper": """
        def clipped(w):
            with k.when(w > 2):
                w = w * 0
            return w
        k.store(y[i], clipped(v))""",
    "under a block of the user's": """
        @contextlib.contextmanager
        def large():
            with k.when(v > 2):
                yield
        with large():
            v = v * 0
        k.store(y[i], v)""",
    "in a loop that a generator opens": """
        def steps():
            with k.loop(3) as j:
                yield j
        for j in steps():
            v = v * 2
            k.store(y[i], v)""",
    "first set in an earlier iteration": """
        with k.loop(3) as j:
            with k.when(below(j, 1)):
                first = j + 1
            k.store(y[i], first)""",
    "passed down a chain of equal values": """
        a = b = c = 0
        with k.loop(4):
            k.store(y[i], c)
            c, b, a = b, a, v""",
    "set to the same value in two blocks": """
        found = False
        with k.when(v > 3):
            found = True
        with k.when(v < 2):
            found = True
        k.store(y[i], int(found))""",
    "put back by an inner block": """
        a = 0
        with k.loop(2):
            k.store(y[i], a)
            a = 1
            with k.when(v > 2):
                a = 0""",
    "caught": """
        with k.when(v > 2):
            v = v * 0
        with contextlib.suppress(Exception):
            k.store(y[i], v)""",
}


@pytest.mark.parametrize("body", REFUSED.values(), ids=REFUSED)
def test_the_block_may_lie_anywhere(body):
    with pytest.raises(IRError, match="is changed in the"):
        run(body)


@pytest.mark.parametrize(
    "body",
    [
        "with k.when(v > 2):\n return y\nk.store(y[i], v)",
        "def f():\n with k.when(v > 2):\n  return v * 0\n return v\nk.store(y[i], f())",
        "for n in range(3):\n with k.when(v > n):\n  break\n k.store(y[i], n)",
        "for n in range(3):\n with k.when(v > n):\n  continue\n k.store(y[i], n)",
        "try:\n with k.when(v > 2):\n  raise KeyError\nexcept KeyError:\n k.store(y[i], v)",
    ],
)
def test_python_cannot_leave_a_block_early(body):
    with pytest.raises(IRError, match="leaves the 'when' of line"):
        run(body)


@pytest.mark.parametrize(
    "body",
    [
        "def f():\n with k.loop(4) as j:\n  with k.when(below(i, j)):\n   return\nf()",
        "def f():\n with k.loop(4), k.when(v > 1), k.when(v < 3):\n  return\nf()",
        "for n in range(2):\n with k.loop(4), k.when(v > 2):\n  continue",
    ],
)
def test_python_cannot_skip_the_other_iterations_of_a_loop(body):
    with pytest.raises(IRError, match="leaves the 'loop' of line"):
        run(body)


def test_a_counter_cannot_reach_the_kernel_as_text():
    with pytest.raises(IRError, match="depends on 'n'"):
        run("n = 0\nwith k.loop(4):\n k.store(y[i], float(f'{n}' == '0'))\n n += 1")


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("if k.when(v > 2):\n k.store(y[i], v)", "'when' of line 4 is never opened"),
        ("k.when(v > 2)\nk.store(y[i], v)", "'when' of line 4 is never opened"),
        ("@k.when(v > 2)\ndef _():\n k.store(y[i], v)", "'when' of line 4 is never opened"),
        ("for j in k.loop(4):\n k.store(y[j], v)", "Write 'with k.loop"),
        ("y[i] = v", "user.py:4: .*k.store"),
        ("x[i] * 2", "user.py:4: .*k.load"),
        ("below(i, 2) & below(0, i)", "user.py:4: .*A mask takes only"),
        ("np.sqrt(v)", "user.py:4: .*Op.SQRT"),
        ("[5, 6, 7, 8][i]", "user.py:4: .*indexes only buffers"),
    ],
)
def test_a_habit_from_another_language_is_told_what_to_write(body, advice):
    with pytest.raises(IRError, match=advice):
        run(body)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("inside", "branch on a mask"),
        ("not inside", "branch on a mask"),
        ("() + inside + inside", "branch on a mask"),
        ("any([inside])", "branch on a mask"),
        ("[below(0, 2)][0]", "branch on a mask"),
        ("i in {0, 1}", "cannot be searched"),
        ("{0: 1}.get(i + 1)", "cannot be searched"),
        ("{0: 1}[i]", "cannot be searched"),
        ("{i: 1, 3 - i: 2}[i]", "cannot be searched"),
        ("collections.Counter([0])[i]", "cannot be searched"),
        ("v in {1.0, 2.0}", "cannot be searched"),
        ("v in (1.0, 2.0)", "Op.EQ"),
        ("[0, 1].count(i)", "cannot compare or branch"),
        ("x[i]", "Load it"),
        ("x[i] == 1", "Load it"),
    ],
)
def test_python_cannot_decide_what_differs_between_threads(test, message):
    with pytest.raises(IRError, match=rf"user.py:5: .*{message}"):
        run(f"inside = below(i, 2)\nif {test}:\n k.store(y[i], v)")


def test_a_size_is_found_in_a_set_or_a_dict():
    @treadle.kernel
    def write(k, x):
        y, (n,) = k.output(x.dtype, ()), x.shape
        k.store(y[()], {2: 10}.get(n, 20) + (n in {3, 4}))
        return y

    compiled = treadle.jit(write, backend="reference", dynamic=True)
    assert [compiled(np.ones(n)) for n in (5, 2, 3)] == [20, 10, 21]


ACCEPTED = {
    "names that are reused": """
        for n in (1, 2):
            with k.loop(2) as j, k.when(below(j, n) + below(i, 9)):
                w, done = v * n, n > 1
            with k.when(below(i, n)):
                w, done = v * n, n > 1
                if done and n == 2:
                    continue
        with k.loop(1) as j:
            w = v * 2
            k.store(y[i], w)""",
    "scratch containers": """
        parts, named, box = [None, 0], {}, Box()
        for _ in range(2):
            with k.loop(2):
                parts[0] = parts[1] = named["v"] = box.value = v
                k.store(y[i], sum(parts) + named["v"] - box.value)""",
    "a private total": """
        total = k.private(x.dtype, [1])
        k.store(total[0], 0)
        with k.loop(2):
            k.store(total[0], k.load(total[0]) + v)
        k.store(y[i], k.load(total[0]))""",
    "new names": """
        with k.when(below(i, 4)):
            tile, factor = k.local(x.dtype, [4]), 2
            k.store(tile[i], v)
        k.store(y[i], k.load(tile[i]) * factor)""",
    "a nest of any depth": """
        with contextlib.ExitStack() as stack:
            indices = []
            for extent in (2, 1, 3):
                indices.append(stack.enter_context(k.loop(extent)))
            with k.when(below(sum(indices), 1)):
                k.store(y[i], v * 2)""",
    "a return that skips nothing": """
        def finish():
            with k.when(v > 0), k.when(v < 9):
                k.store(y[i], v * 2)
                return
        finish()""",
    "a log, and counters that number labels": """
        log, n, serials = [], 0, itertools.count()
        for _ in range(2):
            with k.loop(2):
                n += 1
                log.append(v)
                part = k.private(x.dtype, [1], f"part{n}_{next(serials)}")
                k.store(part[0], v * 2)
                k.store(y[i], k.load(part[0]))""",
    "a nest that a recursion builds": """
        def nest(depth, j):
            if depth == 0:
                return k.store(y[i], k.load(x[i]) * j / 3 * 2)
            with k.loop(2) as bit:
                return nest(depth - 1, j * 2 + bit)
        nest(2, 0)""",
    "indices as keys": """
        near = {i + d: v * d for d in (1, 2)}
        k.store(y[substitute(i, {i: i})], near[i + 2])""",
    "a mask that is kept": """
        inside = below(i, 4)
        k.store(y[i], k.load(x[k.index(v.cast(DType.INT64) - 1, 4, inside)]) * 2)""",
}


@pytest.mark.parametrize("body", ACCEPTED.values(), ids=ACCEPTED)
def test_what_means_the_same_in_python_is_accepted(body):
    assert run(body) == [2, 4, 6, 8]


def folding(identity, combine):
    class Mine(Reducer):
        def identity(self, dtypes):
            return (Literal(identity, dtypes[0]),)

        def combine(self, left, right):
            return (combine(left[0], right[0]),)

    return Mine()


def reduced(function, reducer, x):
    return treadle.jit(lambda x: function(reducer, x), backend="reference")(x).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    ("reducer", "message"),
    [
        (folding(1, lambda a, b: a + b), "identity is not neutral"),
        (folding(0, lambda a, b: a * b), "identity is not neutral"),
        (folding(0, lambda a, b: a - b), "combine is not associative"),
        (folding(0, lambda a, b: a * 2 + b * b), "combine is not associative"),
    ],
)
def test_a_reducer_that_breaks_a_law_is_refused(reducer, message, dtype):
    for function in (treadle.reduce, treadle.scan):
        with pytest.raises(IRError, match=f"Mine.{message}"):
            reduced(function, reducer, np.ones(3, dtype))


def test_only_a_reduction_needs_a_combine_that_commutes():
    latest = folding(0, lambda a, b: apply(Op.SELECT, apply(Op.EQ, b, 0), a, b))
    assert reduced(treadle.scan, latest, np.float32([1, 0, 3, 0])) == [1, 1, 3, 3]
    with pytest.raises(IRError, match="does not commute"):
        reduced(treadle.reduce, latest, np.float32([1, 0, 3, 0]))


def test_a_reducer_need_keep_the_laws_only_on_the_values_that_it_is_for():
    x = np.float32([0.5, 0.25])
    assert reduced(treadle.reduce, folding(0, lambda a, b: apply(Op.MAX, a, b)), x) == 0.5
    assert reduced(treadle.reduce, folding(1, lambda a, b: apply(Op.MIN, a, b)), x) == 0.25
    assert reduced(treadle.reduce, folding(0, lambda a, b: a + b - a * b), x) == 0.625
