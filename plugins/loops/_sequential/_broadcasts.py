"""Give an op a second form for when none of its run-time extents turns out to broadcast.

Two slices whose lengths come from the data may broadcast, so a view reads `x[i * min(1, n - 1)]`.
No vector can follow such a stride, although it is almost always 1.
"""

from collections.abc import Sequence

import attrs

from treadle.ir import Index, Least, Mask, Node, Value, View, nonnegative, product, terms, variables


def _is_step(atom: Index) -> bool:
    return isinstance(atom, Least) and atom.left == 1 and not variables(atom)


def without_empty_case(extent: Index) -> Index:
    """An index that is no lower. Two extents broadcast to `max(a, b) * min(a, b, 1)`."""
    result: Index = 0
    for atoms, coefficient in terms(extent):
        flags = [atom for atom in atoms if isinstance(atom, Least) and atom.left == 1]
        rest = product([coefficient, *(atom for atom in atoms if atom not in flags)])
        is_lower = all(map(nonnegative, [rest, *flags]))
        result += rest if is_lower else product([rest, *flags])
    return result


def without_broadcasts(values: Sequence[Value], nodes: Sequence[Node]) -> tuple[list[Value], Mask]:
    """The values with a 1 for each such factor in `nodes`, and where they equal the old ones.

    `nodes` has each producer before its readers.
    """
    steps: dict[Index, None] = {}

    def plain(index: Index) -> Index:
        result: Index = 0
        for atoms, coefficient in terms(index):
            if any(map(variables, atoms)):
                steps.update(dict.fromkeys(filter(_is_step, atoms)))
                atoms = tuple(atom for atom in atoms if not _is_step(atom))
            result += product([coefficient, *atoms])
        return result

    new: dict[Value, Value] = {}
    for old in nodes:
        node = old.with_inputs([new.get(value, value) for value in old.inputs])
        if isinstance(node, View) and any(
            _is_step(a) for i in node.indices for m, _ in terms(i) for a in m
        ):
            node = attrs.evolve(node, indices=tuple(map(plain, node.indices)))
        new[old.output()] = node.output()
    return [new.get(value, value) for value in values], tuple(step - 1 for step in steps)
