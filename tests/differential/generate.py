"""Hypothesis draws a program one step at a time, and the oracle says which steps fit."""

import contextlib
import functools
import math
import random
import re

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from differential.forms import FAMILIES, IDIOMS
from differential.oracle import Case, UnfitError, evaluate, need
from differential.program import FLOATS, INTEGERS, LAYOUTS, Input, Program, Step, is_float

# The long ones lie around a vector, a warp, a tile and a work-group.
EXTENTS = (1, 2, 3, 4, 5) * 4 + (0, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 67, 129, 257, 1031)
SHORT = (1, 2, 3, 4, 5, 2, 3, 7, 0)
DTYPES = ("float32",) * 9 + ("float64", "float16", "int32", "bool") + FLOATS + INTEGERS + ("bool",)
FILLS = ("normal",) * 4 + ("whole", "whole", "special", "special", "nan", "bits", "offset")
OPTIONS = {
    "flag": (False, True),
    "end": (0, -1),
    "count": (1, 2, 3, 0),
    "offset": (0, 1, -1, 2, -2),
    "simple": (1, 2, 0, -1, 3, 0.5, -1.5, 2.0),  # every float type holds these
    "number": (
        1,
        2,
        0,
        -1,
        7,
        300,
        0.5,
        1.0,
        0.0,
        -0.0,
        0.1,
        -2.5,
        4.0,
        1e30,
        np.inf,
        np.nan,
        True,
    ),
    "exponent": (2, 3, 1, 0, -1, -2, 0.5, 1.5, -0.5, 4, 2.5, 0.25),
    "share": (0.5, 0.0, 1.0, 0.3, [0.25, 0.9]),
    "order": (2, 1, np.inf, -np.inf, 0),
    "dtype": DTYPES[8:],
    "wide": ("float64", "float32", "int64"),
    "mode": ("wrap", "clip"),
    "edge": ("edge", "reflect", "symmetric", "wrap"),
    "overlap": ("full", "same", "valid"),
}
# A form's first operand: the ranks and dtypes for a new one, and what an old one must be like.
ANY = (1, 2, 2, 2, 3, 3, 1, 4, 5)
SUBJECTS = {
    "a": ((*ANY, 0), DTYPES, lambda x: True),
    "a1": (ANY, DTYPES, lambda x: x.ndim > 0),
    "a2": ((2, 2, 3, 3, 4, 5), DTYPES, lambda x: x.ndim > 1),
    "filled": (ANY, DTYPES, lambda x: x.ndim and x.size),
    "sure": (ANY, DTYPES, lambda x: True),
    "real": (ANY, FLOATS, lambda x: is_float(x.dtype)),
    "single": (ANY[1:], FLOATS[:1] + FLOATS[:2], lambda x: x.ndim and x.dtype.name in FLOATS[:2]),
    "whole": (ANY, (*INTEGERS, "bool"), lambda x: not is_float(x.dtype)),
    "vector": ((1,), DTYPES, lambda x: x.ndim == 1 and x.size < 1100),
    "matrix": ((2,), DTYPES, lambda x: x.ndim == 2 and max(x.shape) < 300),
    "square": ((2,), DTYPES, lambda x: x.ndim == 2 and x.shape[0] == x.shape[1]),
    "triples": (ANY, DTYPES, lambda x: x.shape[-1:] == (3,)),
    "out": (ANY, DTYPES, lambda x: isinstance(x, np.ndarray) and x.flags.writeable),
}
STICKY = ("key", "full", "first", "short")  # named twice in a form, these mean the same twice
below = functools.cache(lambda count: st.integers(0, count - 1))


class Draft:
    """A program so far. `self[name]` is the text for a name in a form."""

    def __init__(self, draw):
        self.draw, self.lines, self.values, self.steps = draw, {}, {}, []
        self.budget = self.pick((600,) * 8 + (3000,) * 7 + (40_000,))  # elements of an input

    def pick(self, choices):
        return choices[self.draw(below(len(choices)))]

    def add(self, line):
        k = len(self.lines)
        self.values[k] = evaluate(line, self.values)
        self.lines[k] = line
        return k

    def new(self, shape, dtype, fill=None):
        need(math.prod(max(n, 1) for n in shape) <= 60_000)
        fill = self.pick(FILLS) if fill is None else fill
        layout = self.pick(("C",) * 5 + LAYOUTS)
        return self.add(Input(dtype, tuple(shape), fill, layout, self.pick(range(256))))

    def old(self, fits, exact=False):
        """The latest values are the likeliest, which makes chains for fusion."""
        found = [
            k
            for k, (value, slack) in reversed(self.values.items())
            if hasattr(value, "dtype") and fits(value) and (slack is None or not exact)
        ]
        return found and [self.pick(found[:1] * (2 * len(found)) + found)]

    def build(self, form):
        """Try a form on old values, and then on new ones."""
        for attempt in range(5):
            count, self.chosen, self.is_fresh = len(self.lines), {}, attempt > 1
            with contextlib.suppress(UnfitError):
                self.subject = self.choose_subject(form.text)
                self.x = self.values[self.subject].value
                if ".at(" in form.text:  # NumPy rounds 16 bits at each turn, and Treadle once
                    need(self.x.dtype.name not in FLOATS[2:])
                if re.search(r"nanarg|nanmedian|nan_to_num|np\.sign\(", form.text):
                    # NumPy's do not take it for a float, or do not treat it as they do the others.
                    need(self.x.dtype.name != "bfloat16")
                self.steps.append(self.add(Step(form.rule, form.text.format_map(self))))
                return True
            for k in range(count, len(self.lines)):
                del self.lines[k], self.values[k]
        return False

    def choose_subject(self, text):
        if not (names := [name for name in SUBJECTS if f"{{{name}}}" in text]):
            return self.steps[-1]
        if "{back" in text:
            return self.origin
        ranks, dtypes, fits = SUBJECTS[name := names[0]]
        if not self.is_fresh and (found := self.old(fits, name in ("out", "sure"))):
            self.origin = found[0]
            return self.origin
        shape = [self.pick(EXTENTS) for _ in range(self.pick(ranks))]
        if shape and self.budget > 10_000:
            shape[self.pick(range(len(shape)))] = self.pick((257, 1031, 4100, 17_000))
        if name == "square":
            shape[1] = shape[0] = min(shape[0], 67)
        if name in ("vector", "matrix"):
            shape = [min(n, 129) for n in shape]
        while math.prod(max(n, 1) for n in shape) > self.budget:
            axis = self.pick([k for k, n in enumerate(shape) if n > 1])
            shape[axis] = min(shape[axis] // 2, self.pick((1, 2, 3, 5, 17, 33)))
        if name == "triples":
            shape[-1] = 3
        self.origin = self.new(shape, self.pick(dtypes))
        need(fits(self.values[self.origin].value))
        return self.origin

    def __getitem__(self, name):
        if name in SUBJECTS:
            return f"v{self.subject}"
        if name in OPTIONS:
            return repr(self.pick(OPTIONS[name]))
        if name.startswith("back"):
            return f"v{self.steps[-int(name[4:])]}"
        if name not in STICKY or name not in self.chosen:
            self.chosen[name] = getattr(self, name)()
        return self.chosen[name]

    def operand(self, shape, dtype=None, letter="v"):
        """Mostly of the subject's dtype. An old value of the right type serves half the time."""
        own = self.x.dtype.name
        dtype = dtype or (own if self.pick((1, 1, 1, 0)) else self.pick(DTYPES))
        found = None
        if not self.is_fresh and self.pick((True, False)):
            found = self.old(
                lambda v: v.shape == tuple(shape) and v.dtype == dtype and v is not self.x
            )
        return f"{letter}{found[0] if found else self.new(shape, dtype)}"

    def narrower(self):
        shape = self.x.shape[self.pick(range(self.x.ndim + 1)) :]
        return [self.pick((n, n, 1)) for n in shape]

    def b(self):
        """It broadcasts against the subject, and may stretch it."""
        shape = [self.pick(SHORT) if n == 1 and self.pick((0, 0, 1)) else n for n in self.x.shape]
        return self.operand(self.narrower() if self.pick((1, 1, 0)) else shape)

    def like(self):
        return self.operand(
            self.narrower() if self.pick((0, 1)) else self.x.shape, self.x.dtype.name
        )

    def same(self):
        return self.operand(self.x.shape)

    def twin(self):
        return self.operand(self.x.shape, self.x.dtype.name)

    def scalar(self):
        return self.operand((), self.x.dtype.name)

    def argument(self):
        """A Python float, which is a run-time value and adapts to an array's dtype."""
        given = Input("float64", (), self.pick(FILLS), "python", self.pick(range(256)))
        return f"k{self.add(given)}"

    def small(self):
        return self.operand([self.pick(SHORT) for _ in range(self.pick((1, 0, 1, 2)))])

    def short(self):
        return self.operand([self.pick(SHORT)])

    def row(self):
        return self.operand(self.x.shape[-1:])

    def right(self):
        return self.operand([self.x.shape[-1], self.pick(EXTENTS[:-2])])

    def batched(self):
        batch = [self.pick((n, n, n, 1)) for n in self.x.shape[:-2]]
        return self.operand([*batch, self.x.shape[-1], self.pick(EXTENTS[:-2])], self.x.dtype.name)

    def mask(self):
        return self.operand(self.narrower(), "bool", "k")

    def full(self):
        return self.operand(self.x.shape, "bool", "k")

    def shifts(self):
        return f"k{self.new(self.narrower(), 'int32', self.pick((5, 300)))}"

    def indices(self, axis, shape=None):
        need(self.x.ndim and self.x.shape[axis])
        if shape is None:
            shape = [self.pick(SHORT) for _ in range(self.pick((1, 1, 2)))]
        wide = [name for name in INTEGERS if np.iinfo(name).max >= self.x.shape[axis]]
        dtype = self.pick(wide[:2] * 2 + wide)
        return f"k{self.new(shape, dtype, self.x.shape[axis])}"

    def first(self):
        return self.indices(0)

    def last(self):
        return self.indices(-1)

    def along(self):
        return self.indices(-1, [*self.x.shape[:-1], self.pick(SHORT)])

    def axis(self):
        need(self.x.ndim)
        return self.pick(range(-1, self.x.ndim))

    def axes(self):
        if not self.x.ndim or (count := self.pick((1, 1, 1, 2, 3, None))) is None:
            return None
        return self.axis() if count == 1 else self.permutation()[:count]

    def permutation(self):
        rest = list(range(self.x.ndim))
        return tuple(rest.pop(self.pick(range(len(rest)))) for _ in range(self.x.ndim))

    def shape(self):
        name, k = f"v{self.subject}", self.pick(range(self.x.ndim + 1))
        factor = self.pick([n for n in (2, 3, 4, 5, 16) if self.x.size % n == 0] or [1])
        merged = f"(*{name}.shape[:{k}], -1, *{name}.shape[{k + 2}:])"
        return self.pick((merged, f"{name}.shape[::-1]", (factor, -1), (-1, factor), -1))

    def key(self):
        parts = (":", "1:", ":-1", "::-1", "::2", "1::3", "-2::-2", "2:5", ":", "0", "-1", "None")
        key = [self.pick(parts) for _ in range(self.pick(range(self.x.ndim + 1)) or self.x.ndim)]
        return ", ".join(["..."] * (self.pick((0, 0, 1)) or not key) + key)

    def widths(self):
        return tuple((self.pick((0, 1, 2)), self.pick((0, 1, 0, 5))) for _ in self.x.shape)

    def finish(self):
        steps = [k for k in self.steps if self.lines[k].rule != "write"]
        read = {n for k in self.steps for n in self.lines[k].reads()}
        outputs = [
            k for k in steps if k not in read or len(steps) < len(self.steps) or self.rarely()
        ]
        return Case(Program(self.lines, tuple(outputs), self.rarely()), self.values)

    def rarely(self):
        return self.pick((False,) * 5 + (True,))


@st.composite
def cases(draw, form=None):
    """Programs of 1 to 12 steps, or of just this form."""
    draft = Draft(draw)
    length = 1 if form else draft.pick((1, 2, 3, 3, 4, 4, 5, 6))
    while len(draft.steps) < length:
        if form is None and draft.pick(range(64)) == 63:
            all(map(draft.build, draft.pick(IDIOMS)))
        else:
            draft.build(form or draft.pick(draft.pick(FAMILIES)))
    return draft.finish()


def _bytes(number):
    return random.Random(number).randbytes(4096)


def _property(strategy, test):
    return settings(
        database=InMemoryExampleDatabase(),
        deadline=None,
        phases=[Phase.reuse, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )(given(strategy)(test))


def numbered(strategy, numbers):
    """Example `n` is what Hypothesis makes of the bytes seeded by `n`, so any one can be had
    again by itself. Its own search would spend most examples on variations of the one before."""
    made = []
    feed = _property(strategy, lambda example: made.append(example)).hypothesis.fuzz_one_input
    for number in numbers:
        feed(_bytes(number))
        if made:
            yield number, made.pop()


class _EnoughError(BaseException):
    pass


def shrunk(strategy, number, fails, tries):
    """The simplest example that fails, of at most so many that Hypothesis tries from this one."""
    failed, left = [], iter(range(tries))

    def test(example):
        if next(left, None) is None:
            raise _EnoughError
        if fails(example):
            failed.append(example)
            raise AssertionError

    search = _property(strategy, test)
    for run in (lambda: search.hypothesis.fuzz_one_input(_bytes(number)), search):
        try:
            run()
        except (AssertionError, _EnoughError):
            continue
        break
    return failed[-1] if failed else None
