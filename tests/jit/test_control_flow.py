"""Python's loops and branches on data give Python's results, writes and errors."""

import copy
import itertools
import logging
import math
import types

import numpy as np
import pytest

import treadle
from treadle import UnsupportedError
from treadle.ir import Loop, nested_nodes

X = np.sin(np.arange(40.0))
INTS = np.arange(40, dtype=np.int32) * 7 % 23 - 5
BYTES = (np.arange(40) * 37 % 256).astype(np.uint8)
M = np.cos(np.arange(400.0)).reshape(20, 20) + 5 * np.eye(20)
TABLE = np.arange(20.0)
CASES = []


def given(*calls):
    def register(function):
        CASES.append(pytest.param(function, calls, id=function.__name__))
        return function

    return register


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list | dict):
        assert len(got) == len(want)
        for key in want if isinstance(want, dict) else range(len(want)):
            assert_same(got[key], want[key])
    elif want is None or isinstance(want, str) or np.asarray(want).dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)


def agree(compiled, function, arguments):
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with np.errstate(all="ignore"):
        assert_same((compiled(*ours), ours), (function(*theirs), theirs))


def loops_in(function, *arguments):
    traced, _ = treadle.jit(function, backend="reference")._first_trace(arguments, {})
    return sum(isinstance(node, Loop) for node in nested_nodes(traced.graph))


@given((X, 0.9), (X, 2.0))
def early_return(x, limit):
    for k, value in enumerate(x, 1):
        if value < 0:
            continue
        if value > limit:
            return k
    return None


@given((X,), (-X,))
def queue_with_visited_list(x):
    queue, seen = [0], [(0, 0)]
    while queue:
        k = queue.pop(0)
        for step in (3, 7):
            place = divmod(k + step, 5)
            if k + step < len(x) and x[k + step] > -0.9 and place not in seen:
                seen.append(place)
                queue.append(k + step)
    seen.reverse()
    return seen.pop(-2), seen


@given((M, 5.9), (M, 9.0))
def return_from_two_loops(m, limit):
    for i in range(len(m)):
        for j in range(i, len(m)):
            if m[i, j] > limit:
                return "found", i, j
    return "missing", -1, -1


@given((X, 0.99), (X, 2.0))
def loop_with_else(x, limit):
    for i in range(len(x)):
        if x[i] > limit:
            break
    else:
        i = -1
    return i


@given((np.int64(27),), (np.int64(1),))
def python_ints(start):
    n, steps = int(start), 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@given((BYTES,))
def masked_hash_of_64_bits(data):
    h = 0xCBF29CE484222325
    for byte in data:
        h = ((h ^ int(byte)) * 0x100000001B3) % 2**64
        h ^= h >> 29
    return h


@given((BYTES, 250), (BYTES, 256))
def int_that_wraps_only_if_it_is_numpys(data, limit):
    best = 200
    for byte in data:
        if int(byte) > limit:
            best = byte
    return best, best + 100


@given((INTS,))
def builtins_on_data(a):
    best = 10**12
    for k in range(1, len(a)):
        best = min(best, abs(a[k] - a[k - 1]), max(k, 9))
    return best, max(a), sum(a), any(a > 30), all([a[0] < 0, a[1] < 0])


@given((X,), (-X,))
def logic(x):
    first, second = x[1], x[2]
    inside = 0 < first < second <= 1
    return inside, first > 0 and second, not first or -second, (x[1] > 0) in (False,)


@given((X,))
def math_on_data(x):
    total = 0.0
    for value in x:
        total += math.sqrt(abs(value)) * math.floor(3 * value) + math.atan2(value, 2) + round(value)
    return total


@given((X, X[::-1].copy(), 21), (X, X[::-1].copy(), 22), (X, X[::-1].copy(), np.int64(23)))
def swapped_arguments(u, v, steps):
    for _ in range(steps):
        v[1:-1] = (u[2:] + u[:-2]) / 2
        u, v = v, u
    u[0] = 9
    return u + v


@given((X, X * 0), (X * 3, X * 0), (X * 0, X * 0))
def swaps_that_the_data_ends(u, v):
    for _ in range(17):
        for _ in range(50):
            v[1:-1] = (u[2:] + u[:-2]) / 3
            if abs(v - u)[1:-1].max() < 0.5:
                break
            u, v = v, u
        u[3] += 1
    while v[5] < 1:
        u[:] = v + 0.3
        u, v = v, u
    return u


@given((X,))
def second_name_that_sees_later_writes(x):
    best = x.copy()
    while x.sum() < 500:
        x += 1
        if x[0] == 3:
            best = x
    return best


@given((X, np.int64(3)), (X, np.int64(0)))
def argument_written_and_then_dropped(u, steps):
    for _ in range(steps):
        u[0] += 1
        u = u * 0.5
    u[1] = 7
    return u


@given((X,), (-X,))
def alias_that_a_branch_chooses(x):
    y = x if x[1] > 0 else x * 2
    for i in range(len(y)):
        y[i] += i
    x[0] = -3
    return y


@given((X,))
def three_levels_in_turn(start):
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    for _ in range(31):
        new[1:] = 2 * now[1:] - old[1:] + 0.1 * now[:-1]
        old, now, new = now, new, old
    return old, now


@given((M,))
def rows_of_an_array(m):
    for row, weight in zip(m, reversed(TABLE), strict=True):
        row *= weight
    for i, j in np.ndindex(5, 6):
        m[i, j] += m[j, i]
    return sum(m[k, k] for k in range(20) if k % 3)


@given((X, np.array([0, 3, 3, 20, 99])), (X, np.array([-30, -2, 5, -1, 7])))
def slices_from_the_data(x, ends):
    return [x[ends[k] : ends[k + 1]].sum() for k in range(4)], len(x[ends[0] :])


@given((X, np.int64(3)), (X, np.int64(-7)))
def step_from_the_data(x, step):
    total = 0.0
    for k in range(20, 20 + 2 * step, step):
        total += x[k]
    x[20 :: abs(step)] = total
    return x[:: abs(step)].sum()


@given((60,))
def sieve(n):
    is_prime = np.ones(n, bool)
    for i in range(2, n):
        if is_prime[i]:
            is_prime[i * i :: i] = False
    return is_prime


@given((X,))
def appended_lists(x):
    peaks, states, state = [], [x[:2]], x[:2]
    for i in range(1, len(x) - 1):
        state = state[::-1] * 0.9 + x[i]
        states.append(state)
        if x[i - 1] < x[i] > x[i + 1]:
            peaks.append((i, x[i]))
    return peaks, np.stack(states, 1), np.concatenate(states), states[-1], len(peaks)


@given((X,))
def list_in_a_while(x):
    errors = []
    while abs(x).max() > 1e-3:
        x = x / 2
        errors.append(float(abs(x).max()))
    return errors, np.mean(errors)


@given((X,))
def comprehensions(x):
    pairs = np.array([x[i] * x[j] for i in range(20) for j in range(i) if x[j] > 0])
    return pairs, max(v * v for v in x), any(v > 2 for v in x), all(v < 2 for v in x)


@given((X,))
def types_that_settle_after_a_trip(x):
    previous, total = None, 0
    for value in x:
        total = total + x[:3]
        if previous is not None:
            total *= value - previous
        previous = value
    return total, previous


def clamp(value, low, high):
    if value < low:
        return low
    if value > high:
        return high
    return value


@given((X,))
def state_in_objects_and_closures(x):
    count, state, box = 0, {"sum": x[0]}, types.SimpleNamespace(last=x[0])

    def note(value):
        nonlocal count
        count += 1
        box.last = value

    for value in x:
        if value > 0:
            note(value)
            state["sum"] += clamp(value, 0.2, 0.8)
    return count, state, box.last


@given((X,))
def list_indexed_by_a_counter(x):
    weights, scales = [0.5 * k for k in range(40)], (1, 2, 3)
    for i in range(len(x)):
        x[i] *= weights[i] * scales[i % 3]


@given((INTS,))
def list_as_a_table(a):
    ways, moves = [1] + [0] * 30, [(1, 2), (3, 1)]
    for total in range(1, 31):
        step, weight = moves[a[total] % 2]
        ways[total] = ways[max(total - step, 0)] * weight + 1
    return ways


@given((X,))
def result_that_python_needs(x):
    axis = 0
    for _ in range(5000):
        axis = 1 - axis
    return x.reshape(5, 8).sum(axis)


@given((X, 2.0), (X, 0.0))
def float_arithmetic_in_a_branch(x, k):
    return x * (1 / k) if k != 0 else x


@given((X,))
def break_in_a_loop_over_a_list(x):
    for scale in [1.0, 0.5, 0.25, 0.125]:
        if (x * scale).max() < 0.3:
            break
    for k in itertools.count():
        if x[k] < -0.9:
            return scale, k
    raise AssertionError


@given((X,))
def jumps_inside_with_and_try(x):
    total = x[0]
    for value in x:
        with np.errstate(all="ignore"):
            if value < -0.99:
                break
        try:
            if value < 0:
                continue
        finally:
            total += 1
        total += value
    return total


@given((X.astype(np.float32), 0.5), (X.astype(np.float32), 9.0))
def float_that_only_numpys_path_rounds(x, limit):
    total, least = 1e9, 1e300
    for value in x:
        total += value if value > limit else 1.0
        if value > limit:
            least = value
    return total - 1e9, math.isinf(least), least * 2


@given((INTS,))
def infinity_and_then_integers(a):
    best = math.inf
    for value in a:
        best = min(best, abs(value) * np.int64(2**55) + 1)
    return best, a[best]


@given((X, 0.5), (X, 2.0))
def results_of_several_types(x, limit):
    status, found = "none", False
    for k, value in enumerate(x):
        if value > limit:
            status, found = "some", k
            break
    return status, found, found is False, status == "some"


@given((BYTES,))
def list_of_pythons_and_numpys_numbers(data):
    sums, stack = [0], []
    for byte in data:
        sums += [sums[-1] + byte]
        while stack and stack[-1] < byte:
            stack.pop()
        stack.append(int(byte))
    return (
        sums[::-7],
        np.array(sums),
        sum(stack) * 2**40,
        data[[k for k in range(40) if data[k] > 99]],
    )


@given((X,))
def extremes_of_pairs(x):
    best = max((value, k) for k, value in enumerate(x))
    return best, min((value for value in x if value > 5), default=-1)


@given((X,), (X[:39],))
def lists_that_change_inside_a_list(x):
    table, rows = [[0.0] for _ in range(len(x))], []
    table[0][0] = x[1]
    for value in x:
        rows.append(row := [value, 0.0])
        row[1] = 2 * value
    return table[0], rows[-1]


@pytest.mark.parametrize(("function", "calls"), CASES)
def test_a_compiled_function_agrees_with_python(function, calls, caplog):
    compiled = treadle.jit(function, backend="reference")
    with caplog.at_level(logging.WARNING, "treadle"):
        for arguments in calls:
            agree(compiled, function, arguments)
    assert not caplog.records  # it has not run in Python


@pytest.mark.slow
@pytest.mark.parametrize(("function", "calls"), CASES)
def test_its_kernels_agree_too(function, calls):
    for arguments in calls:
        agree(treadle.jit(function), function, arguments)


def relax(x, steps):
    for _ in range(steps):
        x = np.cumsum(x) / 40
    return x


def test_a_short_loop_is_unrolled_and_a_long_one_is_traced_once():
    assert loops_in(relax, X, 3) == 0
    assert loops_in(relax, X, 10**9) == 1


def test_a_few_trips_whose_shapes_follow_from_the_counter_are_unrolled():
    def stages(x):
        for k in range(18):
            x = np.cumsum(x.reshape(2 ** (k % 4), -1), 1).ravel() / 9
        return x

    assert loops_in(stages, X) == 0


def test_a_count_needs_no_program_for_each_value(compiles):
    compiled = treadle.jit(relax, backend="reference")
    for steps in (100, 101, 30, 1, 7, 55):
        agree(compiled, relax, (X, steps))
    assert compiles() == 1


class BadDataError(Exception):
    pass


def validate(x, out):
    assert x[0] == 0, "it must start at zero"
    for i in range(len(x)):
        out[i] = x[i]
        if x[i] > 5:
            raise BadDataError("too large")
        if x[i] < -5:
            raise ValueError(f"element {i} is {x[i]}")


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (0, 1, AssertionError, "start at zero"),
        (30, 9, BadDataError, "too large"),
        (31, -9, ValueError, "element 31 is -9.0"),
    ],
)
def test_assert_and_raise_are_checks_that_change_no_array(place, value, error, message):
    compiled, x, out = treadle.jit(validate, backend="reference"), X.copy(), np.zeros(40)
    x[place] = value
    with pytest.raises(error, match=message) as caught:
        compiled(x, out)
    assert type(caught.value) is error
    assert not out.any()
    agree(compiled, validate, (X, out))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_index_out_of_range_names_its_line(backend):
    def chase(a, steps):
        k = 0
        for i in range(steps):
            k = a[k]
            k = k + a[i] - a[i]
        return k

    first = chase.__code__.co_firstlineno
    for a, line in ((np.arange(1, 41) * 3, 3), (np.zeros(40, int), 4)):
        with pytest.raises(IndexError, match=f"test_control_flow.py:{first + line}: "):
            treadle.jit(chase, backend=backend)(a, 41)


def test_nothing_happens_after_a_raise(capsys):
    log = []

    def admit(x):
        log.append("asked")
        if x[1] > 0:
            raise BadDataError
        log.append("admitted")
        print("welcome")

    with pytest.raises(BadDataError):
        treadle.jit(admit, backend="reference")(X)
    assert (log, capsys.readouterr().out) == (["asked"], "")


def test_an_assert_stops_the_loop_that_it_guards():
    def spin(k):
        assert k[0] < 1000
        total = 0.0
        for _ in range(k[0]):
            total = total * 0.5 + 1
        return total

    with pytest.raises(AssertionError):
        treadle.jit(spin)(np.array([10**15]))


def test_a_handler_gets_the_error_of_a_number_that_is_still_pythons():
    def mean_above(x, limit):
        total, count = 0.0, 0
        for value in x:
            if value > limit:
                total, count = total + value, count + 1
        try:
            return total / count
        except ZeroDivisionError:
            return -1.0

    for limit in (0.0, 2.0):
        agree(treadle.jit(mean_above, backend="reference"), mean_above, (X, limit))


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_check_that_fails_on_constants_gives_pythons_error():
    def shifted(data):
        return sum(int(data[k] + k * 20) for k in range(40))

    with pytest.raises(OverflowError, match="out of bounds for uint8"):
        treadle.jit(shifted)(BYTES)


def test_python_runs_a_call_that_the_program_cannot_finish(caplog):
    def power(a):
        total = 1
        for value in a:
            try:
                total = total * 1000 // int(value)
            except ZeroDivisionError:
                total += 1
        return total

    compiled = treadle.jit(power, backend="reference")
    for a in (np.full(20, 1000), np.full(20, 3), np.arange(20) % 2 * 1000):
        assert compiled(a) == power(a)
    assert caplog.text.count("runs in Python") == 1


def prints(x):
    for value in x:
        if value > 0:
            print(value)


def draws(x):
    random = np.random.default_rng(0)
    for _ in range(10**6):
        x = x + random.random()
    return x


def takes_from_an_iterator(x):
    numbers = iter(range(100))
    while x.sum() < 50:
        x = x + next(numbers)
    return x


def writes_to_what_it_appended(x):
    track = []
    while x.sum() < 500:
        x += 1
        track.append(x)
    return np.array(track)


def writes_under_two_names(x):
    best = x[:2].copy()
    while x.sum() < 500:
        x += 1
        if x[0] < 3:
            best = x[:2]
    return best


def extends_its_own_list(x):
    queue = [value for value in x if value > 0]
    for value in queue:
        if value > 0.5:
            queue.append(value / 2)


def changes_type(x):
    y = x if x[1] > 0 else x[0]
    return y + 1


@pytest.mark.parametrize(
    ("function", "line", "reason"),
    [
        (prints, 3, "it uses print"),
        (draws, 2, "too long to unroll"),
        (takes_from_an_iterator, 2, "range_iterator"),
        (writes_to_what_it_appended, 5, "Append a copy"),
        (writes_under_two_names, 2, "two names for the same memory"),
        (extends_its_own_list, 2, "length of its own list"),
        (changes_type, 2, "can differ so"),
    ],
)
def test_what_cannot_be_a_region_is_refused_with_its_line(function, line, reason):
    with pytest.raises(UnsupportedError, match=reason) as caught:
        treadle.jit(function, backend="reference")(X.copy())
    assert f"test_control_flow.py:{function.__code__.co_firstlineno + line}: " in str(caught.value)


def test_swapped_arguments_keep_their_loop_and_one_program_for_all_shapes(compiles):
    def relax(u, v, steps):
        for _ in range(steps):
            v[1:-1] = (u[2:] + u[:-2]) / 2
            u, v = v, u
        u[0] += 1

    compiled = treadle.jit(relax, backend="reference", dynamic=True)
    for n in (20, 31):
        agree(compiled, relax, (X[:n], -X[:n], np.int64(n)))
    assert compiles() == 1


def test_a_short_loop_with_effects_has_each_of_them_once(capsys):
    def report(x):
        for k in range(30):
            x = x + 1
            print(k, end=" ")
        return x

    np.testing.assert_allclose(treadle.jit(report, backend="reference")(X), X + 30)
    assert capsys.readouterr().out.split() == [str(k) for k in range(30)]


def test_a_file_that_has_changed_since_its_import_is_not_trusted(tmp_path):
    source = "def f(x):\n    for _ in range(20):\n        x = x + 1\n    return x\n"
    (path := tmp_path / "edited.py").write_text(source.replace("+ 1", "+ 2"))
    exec(compile(source, path, "exec"), scope := {})
    np.testing.assert_allclose(treadle.jit(scope["f"], backend="reference")(X), X + 20)


def test_a_long_loop_with_no_source_is_refused_soon():
    exec("def f(x):\n    for _ in range(10**6):\n        x = x.cumsum()\n", scope := {})
    with pytest.raises(UnsupportedError, match="has no source"):
        treadle.jit(scope["f"], backend="reference")(X)


def test_a_notebook_has_source_too(monkeypatch):
    import linecache

    lines = ["def f(x):\n", "    return np.sqrt(x) if x[1] > 0 else -x\n"]
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, lines, "<cell 1>"))
    exec(compile("".join(lines), "<cell 1>", "exec"), scope := {"np": np})
    agree(treadle.jit(scope["f"], backend="reference"), scope["f"], (-X,))
