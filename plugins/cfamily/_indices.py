"""Spell index expressions."""

from collections.abc import Iterable

from treadle.ir import (
    DType,
    For,
    Index,
    Kernel,
    Least,
    Mask,
    Quotient,
    Remainder,
    Sum,
    indices_of,
    kernel_bound,
    nonnegative,
    product,
    statements,
    subexpressions,
    terms,
    variables,
)
from treadle.plugins.cfamily._dialect import UNSIGNED, Dialect, short_name


def index_dtype(kernel: Kernel) -> DType:
    """int32 if no index, nor any partial sum on the way to one, can leave its range."""
    bound = kernel_bound(kernel)
    return DType.INT32 if isinstance(bound, int) and bound < 2**31 else DType.INT64


class Indices:
    def __init__(self, dialect: Dialect, dtype: DType) -> None:
        self._dialect, self._dtype = dialect, dtype
        self.type = dialect.scalar(dtype)
        self.names: dict[Index, str] = {}

    def _function(self, name: str, body: str) -> str:
        name, parameters = f"{name}_{short_name(self._dtype)}", f"{self.type} a, {self.type} b"
        return self._dialect.function(name, self.type, parameters, body)

    def invariants(self, loop: For) -> list[Index]:
        """The divisions and minima in a loop that could be worked out before it, inner ones first.

        Compilers leave a division in place, since they cannot tell that it never traps.
        """
        indices = dict.fromkeys(i for s in statements(loop.body) for i in indices_of(s))
        parts = (part for index in indices for part in reversed(list(subexpressions(index))))
        return [
            part
            for part in dict.fromkeys(parts)
            if isinstance(part, Quotient | Remainder | Least)
            and part not in self.names
            and variables(part) <= self.names.keys()
        ]

    def text(self, index: Index) -> str:
        if index in self.names:
            return self.names[index]
        match index:
            case int():
                return str(index)
            case Least(1, Sum((((Least(0, negative),), -1),))):  # as in a wrapped index
                return f"({self.type})({self.text(negative)} < 0)"
            case Least(left, right):
                least = self._function("least", "return a < b ? a : b;")
                return f"{least}({self.text(left)}, {self.text(right)})"
            case Quotient(left, right) | Remainder(left, right):
                a, b, divides = self.text(left), self.text(right), isinstance(index, Quotient)
                if isinstance(right, int) and nonnegative(left):
                    unsigned = self._dialect.scalar(UNSIGNED[self._dtype.itemsize])
                    return f"({self.type})(({unsigned})({a}) {'/' if divides else '%'} {b})"
                if isinstance(right, int) and right.bit_count() == 1:  # a shift rounds down too
                    shifted = f">> {right.bit_length() - 1}" if divides else f"& {right - 1}"
                    return f"(({self.type})({a}) {shifted})"
                body = "a / d - (a % d < 0)" if divides else "a % d + (a % d < 0) * d"
                body = f"{self.type} d = b + !b; return (b != 0) * ({body});"
                return f"{self._function('quotient' if divides else 'remainder', body)}({a}, {b})"
            case Sum(parts):
                return self._sum(parts)
        return self.names[index]

    def opaque(self, index: Index) -> str:
        """The index as one lane of a vector, where Clang cannot relate it to the other lanes.

        LLVM 19 sees that a lane follows from another, and then vectorises them in the wrong order.
        """
        body = (
            "\n#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))"
            '\n__asm__("" : "+r"(a));\n#endif\nreturn a;'
        )
        name = f"opaque_{short_name(self._dtype)}"
        function = self._dialect.function(name, self.type, f"{self.type} a", body)
        return f"{function}({self.text(index)})"

    def _sum(self, parts: Iterable[tuple[tuple[Index, ...], int]]) -> str:
        text = ""
        for atoms, scale in parts:
            factors = [self.text(atom) for atom in atoms]
            if abs(scale) != 1 or not atoms:
                factors.append(str(abs(scale)))
            text += f" {'-' if scale < 0 else '+'} {' * '.join(factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def condition(self, mask: Mask) -> str:
        """The mask as a C condition, with the negative terms of each part on the left."""
        tests = []
        for index in mask:
            greater = sum(product([scale, *atoms]) for atoms, scale in terms(index) if scale > 0)
            tests.append(f"{self.text(greater - index)} <= {self.text(greater)}")
        return " && ".join(tests) or "1"
