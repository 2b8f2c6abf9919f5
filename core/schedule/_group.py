"""A fusion group as schedulers see it: its buffers, and the loop domains that it needs."""

import functools
from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    Buffer,
    Expr,
    Graph,
    Index,
    KernelBuilder,
    Literal,
    Node,
    Opaque,
    Reduce,
    Shape,
    Traits,
    Value,
    Var,
    flatten,
    product,
    stride,
    unflatten,
)
from treadle.schedule._elements import Element, Elements, Provider


@attrs.frozen(eq=False)
class Domain:
    """A loop nest before scheduling: one reduction, or all the outputs of one shape.

    `axes` names the dimensions whose extent is not 1. Where one domain reads a reduction at
    its own variables, the two call those axes by the same names.
    """

    name: str
    values: tuple[Value, ...]
    reduction: Reduce | None
    dimensions: tuple[Var, ...]
    elements: tuple[Element, ...]
    """Everything that one iteration computes or loads."""
    axes: dict[str, Var] = attrs.Factory(dict)

    @property
    def reduced(self) -> list[str]:
        """The names of the axes that are reduced."""
        dimensions = [self.dimensions[k] for k in self.reduction.axes] if self.reduction else []
        return [name for name, var in self.axes.items() if var in dimensions]

    @property
    def kept(self) -> list[str]:
        """The names of the other axes."""
        return [name for name in self.axes if name not in self.reduced]

    def extent(self, names: list[str]) -> Index:
        """The product of the extents of these axes."""
        return product(self.axes[name].extent for name in names)

    def names_of(self, element: Element) -> list[str | None]:
        """For each dimension of the element whose extent is not 1, the axis that indexes it."""
        names: dict[Index, str] = {var: name for name, var in self.axes.items()}
        pairs = zip(element.indices, element.value.shape, strict=True)
        return [names.get(index) for index, extent in pairs if extent != 1]


@attrs.frozen(eq=False)
class Group:
    """A subgraph to be turned into kernels. `fixed` values are the same in every call."""

    graph: Graph
    fixed: frozenset[Value] = frozenset()

    @functools.cached_property
    def sources(self) -> dict[Value, Buffer]:
        """The buffer of each input."""
        return {value: Buffer(value.dtype, value.shape, label="x") for value in self.graph.inputs}

    @functools.cached_property
    def results(self) -> dict[Value, Buffer]:
        """The buffer of each output."""
        return {value: Buffer(value.dtype, value.shape, label="y") for value in self.graph.outputs}

    @functools.cached_property
    def opaque(self) -> list[Opaque]:
        """The ops that steps cannot schedule."""
        return [node for node in self.graph.nodes if isinstance(node, Opaque)]

    @functools.cached_property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.graph.nodes if isinstance(node, Reduce)]

    @functools.cached_property
    def values(self) -> dict[str, Value]:
        """Every value in order, by the name that `format_graph` prints."""
        values = [*self.graph.inputs, *(v for node in self.graph.nodes for v in node.outputs)]
        return {f"%{number}": value for number, value in enumerate(values)}

    @functools.cached_property
    def domains(self) -> tuple[Domain, ...]:
        """The reductions in order, then the outputs by shape. The largest, `out`, comes last."""
        by_shape: dict[Shape, list[Value]] = {}
        for value in self.graph.outputs:
            by_shape.setdefault(value.shape, []).append(value)
        shapes = sorted(by_shape, key=lambda shape: sum(extent != 1 for extent in shape))
        domains = [
            self._domain(node.outputs, node, f"reduce{number}")
            for number, node in enumerate(self.reductions)
        ]
        for number, shape in enumerate(shapes, 1):
            values = tuple(by_shape[shape])
            name = "out" if number == len(shapes) else f"out{number}"
            domains.append(self._domain(values, None, name))
        _name_axes(domains)
        return tuple(domains)

    def domain_of(self, values: tuple[Value, ...]) -> Domain:
        """The loop nest that would compute values of one shape. Its axes have no names."""
        return self._domain(values, None)

    def _domain(self, values: tuple[Value, ...], node: Reduce | None, name: str = "") -> Domain:
        needs = node.operands if node else values

        def opaque(element: Element) -> Expr:
            return Literal(0, element.value.dtype)

        providers: dict[Value, Provider] = dict(self.sources)
        for whole in (*self.reductions, *self.opaque):
            providers.update(dict.fromkeys(whole.outputs, opaque))
        dimensions = tuple(map(Var, needs[0].shape))
        elements = Elements(KernelBuilder(), providers)
        for value in needs:
            elements.get(value, tuple(var + 0 for var in dimensions))
        return Domain(name, values, node, dimensions, tuple(elements.known))

    def offsets(self, domain: Domain) -> Iterator[Index]:
        """Where one iteration of the domain reads its inputs, as row-major offsets."""
        for value, indices, _ in domain.elements:
            if value in self.sources:
                yield flatten(indices, value.shape)

    def contiguous(self, domain: Domain, names: list[str]) -> list[str]:
        """The longest tail of these axes that merges into one without adding a division."""
        indices = [*self.offsets(domain), *(c for element in domain.elements for c in element.mask)]
        if domain.reduction is None:
            indices.append(flatten(domain.dimensions, domain.values[0].shape))
        for position in reversed(range(1, len(names))):
            outer, inner = domain.axes[names[position - 1]], domain.axes[names[position]]
            for index in indices:
                step = stride(index, inner)
                if step is None or stride(index, outer) != step * inner.extent:
                    return names[position:]
        return names

    def epilogue_refusal(self, node: Node) -> str | None:
        """Why each result cannot be stored when the node's element in its place is ready."""
        domain, *others = (domain for domain in self.domains if domain.reduction is not node)
        if others or self.graph.outputs[0].type.size != node.types[0].size:
            return f"its outputs are not the size of the {node.name}"
        own = flatten(domain.dimensions, domain.values[0].shape)
        for value, indices, mask in domain.elements:
            if value.node is node and (mask or flatten(indices, value.shape) != own):
                return f"its epilogue moves the elements of the {node.name}"
        return None

    def store_epilogue(
        self, builder: KernelBuilder, node: Node, indices: tuple[Index, ...], ready: Sequence[Expr]
    ) -> None:
        """Given one element of each output of the node, compute and store the group's results."""

        def provide(element: Element) -> Expr:
            return ready[element.value.index]

        elements = Elements(builder, {**self.sources, **dict.fromkeys(node.outputs, provide)})
        shape = node.types[0].shape
        for value, buffer in self.results.items():
            at = indices
            if value.shape != shape:
                at = unflatten(flatten(indices, shape), value.shape)
            builder.store(buffer[at], elements.get(value, at))

    def lanes(self, traits: Traits) -> int:
        """How many lanes suit the widest type that the group accumulates, stores or tests."""
        held = (*self.graph.outputs, *(v for node in self.reductions for v in node.operands))
        if all(value.dtype.itemsize < 4 for value in held):  # then most of the work is on these
            held += tuple(value for value in self.graph.inputs if value.shape)
        return min(traits.lanes(value.dtype) for value in held)


def _axis_classes(domains: list[Domain]) -> dict[Var, list[Var]]:
    """For each variable, those that index the same dimension of a reduction: one of each domain."""
    home = {var: domain for domain in domains for var in domain.dimensions}
    classes = {var: [var] for var in home}
    producers = {value: domain for domain in domains if domain.reduction for value in domain.values}
    for reader in domains:
        for value, indices, _ in reader.elements:
            if (producer := producers.get(value)) and producer.reduction:
                reduced = producer.reduction.axes
                kept = [var for k, var in enumerate(producer.dimensions) if k not in reduced]
                for var, index in zip(kept, indices, strict=True):
                    if isinstance(index, Var) and index in home and index.extent == var.extent:
                        joined = classes[var] + classes[index]
                        if len({home[member] for member in joined}) == len(joined):
                            classes.update(dict.fromkeys(joined, joined))
    return classes


def _name_axes(domains: list[Domain]) -> None:
    classes, names = _axis_classes(domains), dict[Var, str]()
    spare = max(len(domain.dimensions) for domain in domains)
    for domain in reversed(domains):
        reduced = domain.reduction.axes if domain.reduction else ()
        for k, var in enumerate(domain.dimensions):
            if var.extent == 1:
                continue
            if var not in names:
                if domain is domains[-1] or (k in reduced and len(classes[var]) == 1):
                    name = f"r{reduced.index(k)}" if k in reduced else f"i{k}"
                else:
                    name, spare = f"i{spare}", spare + 1
                names.update(dict.fromkeys(classes[var], name))
            domain.axes[names[var]] = var
