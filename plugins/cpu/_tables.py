"""Spell a plan as the tables that `export.c` reads."""

import functools
from collections.abc import Iterable, Sequence

from treadle import UnsupportedError
from treadle.ir import Index, Launch, Least, Lifetime, Quotient, Remainder, Sum, TensorType
from treadle.plugins.cpu._host_calls import failure_of, wrapper_name
from treadle.runtime import Export

_FUNCTIONS = {Least: "lesser", Quotient: "floored", Remainder: "modulo"}
_ROLES = {Lifetime.PREPARED: "PREPARED", Lifetime.SCRATCH: "SCRATCH"}


def literal(text: str) -> str:
    """A C string that is also safe in a comment: it has no `*`, trigraph or line break."""
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"*?\\' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(spelled)}"'


def _array(declaration: str, rows: Iterable[str]) -> str:
    """A row of zeros ends each table, so none is empty."""
    body = "".join(f"    {{{row}}},\n" for row in rows)
    return f"static const struct {declaration}[] = {{\n{body}    {{0}},\n}};\n"


class _Values:
    """Numbers each distinct index, after its parts, and spells the code that works it out."""

    def __init__(self, sizes: Sequence[Index]) -> None:
        self._places = {size: k for k, size in enumerate(sizes)}
        self.texts = [f"sizes[{k}]" for k in range(len(sizes))]

    def place(self, index: Index) -> int:
        if index not in self._places:
            self.texts.append(self._spell(index))
            self._places[index] = len(self.texts) - 1
        return self._places[index]

    def places(self, indices: Iterable[Index]) -> list[str]:
        return [str(self.place(index)) for index in indices]

    def _spell(self, index: Index) -> str:
        def fold(function: str, operands: Iterable[str]) -> str:
            return functools.reduce(lambda a, b: f"{function}(&overflow, {a}, {b})", operands)

        def read(parts: Iterable[Index]) -> list[str]:
            return [f"values[{place}]" for place in self.places(parts)]

        match index:
            case Sum(parts):
                return fold("plus", (fold("times", read([c, *atoms])) for atoms, c in parts))
            case Least(left, right) | Quotient(left, right) | Remainder(left, right):
                return fold(_FUNCTIONS[type(index)], read([left, right]))
        assert isinstance(index, int), "a plan holds no variable but its sizes"
        if not -(2**63) <= index < 2**63:
            raise UnsupportedError(f"the program's shapes hold {index}, which needs over 64 bits")
        return "INT64_MIN" if index == -(2**63) else str(index)


def tables(export: Export) -> str:
    plan, values = export.plan, _Values(export.plan.sizes)

    def called(launch: Launch) -> tuple[str, Sequence[int], Sequence[Index]]:
        """The C function, with the slots and the sizes that it takes."""
        with_error_word = (*launch.slots, len(plan.slots))
        if node := plan.host_call(launch):
            shapes = [value.shape for value in (*node.inputs, *node.outputs)]
            extents = [extent for shape in shapes for extent in shape]
            return wrapper_name(launch.kernel), with_error_word, extents
        name, takes_error_word = export.kernels[launch.kernel]
        return name, with_error_word if takes_error_word else launch.slots, launch.sizes

    def launch_row(launch: Launch) -> str:
        function, slots, sizes = called(launch)
        listed = ", ".join([*map(str, slots), *values.places(sizes)])
        counts = f"{values.place(launch.groups)}, {len(slots)}, {len(sizes)}"
        return f"{function}, {counts}, (const int[]){{{listed or 0}}}"

    def port_row(name: str, slot: int, type_: TensorType) -> str:
        dtype, shape = type_.dtype, ", ".join(values.places(type_.shape))
        return (
            f'{literal(name)}, "{dtype}", {dtype.itemsize}, {slot},'
            f" {values.place(type_.size * dtype.itemsize)}, {len(type_.shape)}, {{{shape or 0}}}"
        )

    last = {slot: time for time, launch in enumerate(plan.prepare) for slot in launch.slots}
    last |= {slot: -1 for launch in plan.launches for slot in launch.slots}

    def slot_row(slot: int) -> str:
        described = plan.slots[slot]
        role = _ROLES.get(described.lifetime, "OTHER") if slot in last else "OTHER"
        role = "STORED" if slot in export.weights else role
        return f"{role}, {values.place(described.nbytes)}, {last.get(slot, -1)}"

    failures = dict.fromkeys(failure for of_kernel in plan.failures for failure in of_kernel)
    launches = (*plan.prepare, *plan.launches)
    failures.update({failure_of(node): None for node in map(plan.host_call, launches) if node})
    arrays = [
        _array("slot slots", map(slot_row, range(len(plan.slots)))),
        _array("launch preparing", map(launch_row, plan.prepare)),
        _array("launch running", map(launch_row, plan.launches)),
        _array("port ports", (port_row(*port) for port in (*export.inputs, *export.outputs))),
        _array(
            "requirement requirements",
            (f"{values.place(index)}, {literal(text)}" for index, text in export.requirements),
        ),
        _array("failure failures", (f"{each.code}, {literal(each.message)}" for each in failures)),
    ]
    values.place(plan.bound)  # `evaluate` reports an overflow, which refuses such sizes
    longest = max((len(slots) + len(sizes) for _, slots, sizes in map(called, launches)), default=0)
    body = "".join(f"  values[{k}] = {text};\n" for k, text in enumerate(values.texts))
    return "\n".join(
        [
            f"enum {{ SLOTS = {len(plan.slots)}, VALUES = {len(values.texts)},"
            f" OPERANDS = {longest} }};\n",
            "static int evaluate(const int64_t* sizes, long long* values) {\n"
            f"  int overflow = 0;\n{body}  return overflow;\n}}\n",
            *arrays,
        ]
    )
