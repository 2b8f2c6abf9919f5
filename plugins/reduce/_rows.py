"""See a group as rows: axes that all its stages keep. Each stage's other axes are its columns."""

import math

import attrs

from treadle.ir import (
    DeviceClass,
    Gather,
    Graph,
    Index,
    Map,
    Op,
    Traits,
    Value,
    stride,
    tile_size,
    variables,
)
from treadle.schedule import Domain, Group

ENOUGH_GROUPS = 16  # fewer leave the device idle, but asking for more costs second launches
ROW_BLOCK = 1024  # the most rows that a group on a CPU takes side by side: a page of float32
_LONG = 1 << 17  # elements that keep one group busy for longer than a second launch takes
SHORT = 4  # a row this short is not worth spreading over lanes or threads
FEW_COLUMNS = 16  # as many streams as a processor's prefetcher follows
_LONG_RUN = 256  # of bytes. In a shorter one, the masked tail costs more than full vectors save
_MOST_LANES = 32
_CHEAP = (Op.ADD, Op.SUB, Op.MUL)


def lanes_for(extent: Index, most: int) -> int:
    """The lanes to take a run of elements in. For a few, scalars cost less than a mask."""
    lanes = tile_size(extent, most)
    return math.gcd(extent, lanes) if isinstance(extent, int) and extent in range(1, 8) else lanes


def misalignment(group: Group) -> str | None:
    """Why the group's rows cannot be computed each by itself, or None if they can."""
    if group.opaque:
        return f"it holds a {group.opaque[0].name}"
    if not group.reductions:
        return "it holds no reduction"
    rows = set(group.domains[0].kept)
    producers = {value: d for d in group.domains if d.reduction for value in d.values}
    for domain in group.domains:
        if not rows <= set(domain.kept) or (domain.reduction and rows != set(domain.kept)):
            return f"{domain.name} and {group.domains[0].name} have different rows"
        for element in domain.elements:
            producer = producers.get(element.value)
            if producer and domain.names_of(element) != producer.kept:
                return f"{domain.name} reads other rows of {producer.name}"
    return None


@attrs.frozen
class Rows:
    """The rows of an aligned group."""

    group: Group

    @property
    def names(self) -> list[str]:
        return self.group.domains[0].kept

    @property
    def count(self) -> Index:
        return self.group.domains[0].extent(self.names)

    @property
    def length(self) -> Index:
        return self.group.reductions[0].length

    def columns(self, domain: Domain) -> list[str]:
        return [name for name in domain.axes if name not in self.names]

    @property
    def contiguous(self) -> int:
        """How many row axes at the end are contiguous in every stage."""
        return min(len(self.group.contiguous(domain, self.names)) for domain in self.group.domains)

    @property
    def width(self) -> Index:
        """How many rows lie side by side."""
        return self.group.domains[0].extent(self.names[len(self.names) - self.contiguous :])

    @property
    def is_plain_reduction(self) -> bool:
        """Whether only one stage loops over columns."""
        _, *later = self.group.domains
        return not any(domain.reduction or self.columns(domain) for domain in later)

    @property
    def shares_planes(self) -> bool:
        """Whether each array that varies along the last row axis is the same in all the planes.

        In a table of distances, for one, every point meets the same other points.
        """
        domain, cut = self.group.domains[0], len(self.names) - self.contiguous
        planes = [domain.axes[name] for name in self.names[:cut]]
        used = [variables(offset) for offset in self.group.offsets(domain)]
        return bool(planes) and all(
            found.isdisjoint(planes) for found in used if domain.axes[self.names[-1]] in found
        )

    def lanes(self, traits: Traits) -> int:
        """How many lanes suit what the passes over a row compute. Results are too few to count."""
        if not self.is_plain_reduction or traits.device_class is DeviceClass.GPU:
            return self.group.lanes(traits)
        terms = Graph(self.group.graph.inputs, self.group.reductions[0].operands)
        run = self.width if self.across_rows else self.length
        if isinstance(run, int) and run >= _LONG_RUN and self._is_on_bytes(terms):
            return min(_MOST_LANES, traits.vector_bytes)
        return Group(terms).lanes(traits)

    def _is_on_bytes(self, terms: Graph) -> bool:
        """Whether all is computed a byte wide, from arrays that are read in order."""
        domain = self.group.domains[0]
        along = domain.axes[(domain.kept if self.across_rows else domain.reduced)[-1]]
        return (
            all(node.types[0].dtype.itemsize == 1 for node in terms.nodes)
            and all(value.dtype.itemsize == 1 for value in terms.inputs if value.shape)
            and all(stride(offset, along) in (0, 1) for offset in self.group.offsets(domain))
        )

    def are_few(self, traits: Traits) -> bool:
        """Whether whole rows would leave most of the device idle. Unknown counts are large."""
        if not isinstance(self.count, int):
            return False
        across = 32 if self.across_rows else 1  # rows that one group takes together
        on_cpu = traits.device_class is DeviceClass.CPU
        streams = self.across_rows and on_cpu and not self.shares_planes
        if streams and isinstance(self.width, int) and isinstance(self.length, int):
            across = max(across, min(self.width, ROW_BLOCK))
        if self.count >= ENOUGH_GROUPS * across:
            return False
        if isinstance(self.length, int):
            return self.length * across > _LONG
        return self.count == 1 or self.is_plain_reduction

    @property
    def across_rows(self) -> bool:
        """Whether lanes and threads should run across rows: the outer form of a reduction."""
        domain = self.group.domains[0]
        # To combine the lanes of several states costs more than to fill them one by one.
        is_costly = self.is_plain_reduction and len(self.group.reductions[0].identity) > 1
        short = FEW_COLUMNS if is_costly else SHORT
        if not domain.kept or (isinstance(self.length, int) and self.length <= short):
            return bool(domain.kept)
        row, column = domain.axes[domain.kept[-1]], domain.axes[domain.reduced[-1]]
        offsets = [offset for offset in self.group.offsets(domain) if column in variables(offset)]
        # A vector that all rows share is cheap to read either way, so the matrices decide.
        offsets = [offset for offset in offsets if row in variables(offset)] or offsets
        by_row, by_column = ([stride(o, var) for o in offsets] for var in (row, column))
        # Failing a stride of 1, one of 2 is that of the parts of complex numbers.
        return (by_row.count(1), by_row.count(2)) > (by_column.count(1), by_column.count(2))

    def reused(self, *, costly_only: bool) -> dict[Value, Domain]:
        """Whole rows that a later stage needs again, each with the first stage that needs it."""
        group = self.group
        seen: dict[Value, Domain] = {}
        found: dict[Value, Domain] = {}
        stops = [*group.sources, *(v for node in group.reductions for v in node.outputs)]
        for domain in group.domains:
            needs = domain.reduction.operands if domain.reduction else domain.values
            fresh = Graph((*seen, *stops), needs).nodes
            for value in (*needs, *(value for node in fresh for value in node.inputs)):
                if value in seen and value not in found and self._is_whole_row(value, seen[value]):
                    cone = Graph((*found, *stops), (value,)).nodes
                    ops = [node for node in cone if isinstance(node, Map | Gather)]
                    cost = sum(1 if isinstance(n, Map) and n.op in _CHEAP else 2 for n in ops)
                    if cost > 1 or not costly_only:
                        found[value] = seen[value]
            seen = {element.value: domain for element in domain.elements} | seen
        return found

    def _is_whole_row(self, value: Value, first: Domain) -> bool:
        """Whether every stage reads the value at just its own row and column."""
        patterns = set()
        extents = [extent for extent in value.shape if extent != 1]
        for domain in self.group.domains:
            for element in (e for e in domain.elements if e.value is value):
                names = domain.names_of(element)
                if (
                    element.mask
                    or sorted(map(str, names)) != sorted(domain.axes)
                    or [name for name in names if name not in self.names] != self.columns(domain)
                    or [domain.axes[str(name)].extent for name in names] != extents
                ):
                    return False
                patterns.add(tuple(name if name in self.names else None for name in names))
        return len(patterns) == 1 and bool(self.columns(first))
