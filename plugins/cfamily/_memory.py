"""Spell loads and stores: whole vectors, a range of lanes, or lane by lane."""

from collections.abc import Iterator, Mapping

import attrs

from treadle.ir import (
    NEVER,
    Access,
    Buffer,
    DType,
    Index,
    Mask,
    Op,
    Var,
    maximum,
    minimum,
    simplify_mask,
    stride,
    substitute,
    variables,
)
from treadle.plugins.cfamily._dialect import held_dtype
from treadle.plugins.cfamily._indices import Indices
from treadle.plugins.cfamily._named import Named
from treadle.plugins.cfamily._values import Values


def stored_dtype(buffer: Buffer) -> DType:
    return DType.UINT8 if buffer.dtype is DType.BOOL else held_dtype(buffer.dtype)


def at_lane(index: Index, lane: Var | None, number: int) -> Index:
    return substitute(index, {lane: number}) if lane else index


def mask_at_lane(mask: Mask, lane: Var | None, number: int) -> Mask:
    return simplify_mask(mask, {lane: number} if lane else None)


def _halves(access: Access) -> Iterator[Access]:
    assert access.lane is not None
    lane = Var(access.lanes // 2)
    for first in (0, access.lanes // 2):
        moved = {access.lane: lane + first}
        indices = tuple(substitute(index, moved) for index in access.indices)
        yield Access(access.buffer, indices, simplify_mask(access.mask, moved), lane)


def _all_or_none(access: Access) -> bool:
    return not any(access.lane in variables(condition) for condition in access.mask)


def _part_of_pairs(access: Access) -> int | None:
    """0 or 1, if the access takes that part of adjacent pairs, as of complex numbers."""
    if access.lane is None or access.mask or access.buffer.shape[-1:] != (2,):
        return None
    part = access.indices[-1]
    return part if isinstance(part, int) and stride(access.offset, access.lane) == 2 else None


def _first_parts(access: Access) -> Access:
    return attrs.evolve(access, indices=(*access.indices[:-1], 0))


@attrs.frozen
class Memory:
    values: Values
    indices: Indices
    buffers: Mapping[Buffer, str]

    def pointer(self, access: Access) -> str:
        first = self.indices.text(at_lane(access.offset, access.lane, 0))
        return f"{self.buffers[access.buffer]} + ({first})"

    def _elements(self, access: Access) -> Iterator[tuple[str, Mask]]:
        for number in range(access.lanes):
            offset = self.indices.text(at_lane(access.offset, access.lane, number))
            mask = mask_at_lane(access.mask, access.lane, number)
            yield f"{self.buffers[access.buffer]}[{offset}]", mask

    def _is_contiguous(self, access: Access) -> bool:
        if access.lane is None or stride(access.offset, access.lane) != 1:
            return False
        aligned = at_lane(access.offset, access.lane, 0) % access.lanes == 0
        return aligned or self.values.dialect.unaligned_vectors

    def _partial(self, access: Access, *, writes: bool) -> str | None:
        """The start of a call that touches the lanes which the mask leaves, if they are a range."""
        assert access.lane is not None
        low: Index = 0
        high: Index = access.lanes
        for_all_lanes: list[Index] = []
        for condition in access.mask:
            first, step = at_lane(condition, access.lane, 0), stride(condition, access.lane)
            if step == 1:
                low = maximum(low, -first)
            elif step == -1:
                high = minimum(high, first + 1)
            elif step == 0:
                for_all_lanes.append(condition)
            else:
                return None
        buffer = access.buffer
        name = self.values.dialect.partial(
            stored_dtype(buffer), access.lanes, buffer.space, writes=writes
        )
        start, end = map(self.indices.text, (minimum(low, access.lanes), maximum(high, 0)))
        if for_all_lanes:
            end = f"{self.indices.condition(tuple(for_all_lanes))} ? {end} : 0"
        return name and f"{name}({self.pointer(access)}, {start}, {end}"

    def _or_zero(self, element: str, mask: Mask) -> str:
        if mask == NEVER:
            return "0"
        return f"{self.indices.condition(mask)} ? {element} : 0" if mask else element

    def load(self, access: Access) -> Named:
        values, buffer = self.values, access.buffer
        dtype, lanes = stored_dtype(buffer), access.lanes
        if values.is_too_wide(dtype, lanes):
            return values.join(*map(self.load, _halves(access)))
        if (lane := access.lane) and not access.mask and stride(access.offset, lane) == -1:
            indices = tuple(substitute(index, {lane: lanes - 1 - lane}) for index in access.indices)
            rising = self.load(Access(buffer, indices, (), lane))
            return values.assemble(
                [values.lane(rising, k) for k in range(lanes)][::-1], buffer.dtype
            )
        if self._is_contiguous(access) and _all_or_none(access):
            text = values.dialect.load(dtype, lanes, buffer.space, self.pointer(access))
            if access.mask:
                zeros = values.widen(values.literal(0, dtype), lanes).text
                text = f"{self.indices.condition(access.mask)} ? {text} : {zeros}"
            loaded = values.bind(text, dtype, lanes)
        elif self._is_contiguous(access) and (call := self._partial(access, writes=False)):
            loaded = values.bind(f"{call})", dtype, lanes)
        elif (part := _part_of_pairs(access)) is not None and (
            call := values.dialect.pairs(dtype, lanes, writes=False)
        ):
            pointer = self.pointer(_first_parts(access))
            loaded = values.bind(f"{call}({pointer}, {part})", dtype, lanes)
        else:
            scalars = [self._or_zero(element, mask) for element, mask in self._elements(access)]
            if lanes > 1 and not access.mask and dtype.kind in "iu" and dtype.itemsize >= 4:
                loaded = values.bind(values.dialect.gather(dtype, scalars), dtype, lanes)
            else:
                loaded = values.assemble(scalars, dtype)
        if buffer.dtype is DType.BOOL:
            return values.apply(Op.CAST, [loaded], DType.BOOL)
        return loaded.declared_as(buffer.dtype)

    def pair_store(self, first: Access, second: Access) -> str | None:
        """The function that does both stores, if together they fill adjacent pairs."""
        if (_part_of_pairs(first), _part_of_pairs(second)) != (0, 1):
            return None
        if (first.buffer, first.lane) != (second.buffer, second.lane):
            return None
        if first.offset + 1 != second.offset:
            return None
        return self.values.dialect.pairs(stored_dtype(first.buffer), first.lanes, writes=True)

    def store(self, access: Access, value: Named) -> None:
        values, buffer = self.values, access.buffer
        dtype, lanes = stored_dtype(buffer), access.lanes
        if buffer.dtype is DType.BOOL:
            value = values.apply(Op.CAST, [value], dtype)
        if values.is_too_wide(dtype, lanes):
            for half, part in zip(_halves(access), values.split(value), strict=True):
                self.store(half, part)
        elif self._is_contiguous(access) and not access.mask:
            vector, pointer = values.widen(value, lanes).text, self.pointer(access)
            values.line(f"{values.dialect.store(dtype, lanes, buffer.space, pointer, vector)};")
        elif self._is_contiguous(access) and (call := self._partial(access, writes=True)):
            values.line(f"{call}, {values.widen(value, lanes).text});")
        else:
            for number, (element, mask) in enumerate(self._elements(access)):
                if mask != NEVER:
                    guard = f"if ({self.indices.condition(mask)}) " if mask else ""
                    values.line(f"{guard}{element} = {values.lane(value, number)};")
