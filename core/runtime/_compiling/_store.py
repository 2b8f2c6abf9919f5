"""Find programs in the memory cache and the disk cache, and put them there.

If a pass reads weights, their digests join the program's key. Which weights those are is known only
once the pass has run, so the cache also lists, under the rest of the key, the positions that
earlier compiles read. A lookup hashes the weights at those positions. A pass is deterministic, so
if they are the same as then, it would read the same ones and decide the same again.
"""

import collections
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from treadle._forks import ProcessLock
from treadle.ir import Array, HostCall, nested_nodes
from treadle.pipeline._registry import digest
from treadle.pipeline._weight_reader import WeightReader, digest_of_array
from treadle.runtime._cache import read_entry, write_entry
from treadle.runtime._compiling._keys import Key, Uncacheable, remember
from treadle.runtime._compiling._pickling import decode, encode
from treadle.runtime._compiling._program import Program
from treadle.runtime._device import Device

_PROGRAMS_KEPT = 128
_READS_KEPT = 16  # sets of positions for one key; most passes always read the same set


class _Entry(NamedTuple):
    program: Program | bytes
    """Encoded if it has host calls, so that each graph supplies its own code for them."""
    functions: list[Any]
    key_without_weights: str
    positions_read: list[int]


_loaded: collections.OrderedDict[tuple[str, Device], _Entry] = collections.OrderedDict()
_loaded_lock = ProcessLock()


def load_program(
    key: Key | Uncacheable,
    reader: WeightReader,
    generate: Callable[[], Program],
    build: Callable[[Program], list[Any]],
) -> tuple[Program, list[Any]]:
    """A program and its functions. On a miss, `generate` runs the passes with `reader`."""
    program: Program | None
    if isinstance(key, Uncacheable):
        program = generate()
        return program, build(program)
    for complete in _possible_keys(key, reader.arrays):
        text = complete.text
        with _loaded_lock():
            if entry := _loaded.get((text, key.device)):
                _loaded.move_to_end((text, key.device))
        if entry:
            kept = entry.program
            if program := decode(kept, key.graph) if isinstance(kept, bytes) else kept:
                return program, entry.functions
        if (encoded := read_entry(text)) and (program := decode(encoded, key.graph)):
            break
    else:
        program, encoded = generate(), None
        if isinstance(final := key_after_passes(key, reader), Key):
            complete, encoded = final, store(final, program)
    functions = build(program)
    if encoded:
        kept = encoded if program.plan.host_calls else program
        entry = _Entry(kept, functions, _without_weights(key), list(complete.weights))
        with _loaded_lock():
            _loaded[complete.text, key.device] = entry
            if len(_loaded) > _PROGRAMS_KEPT:
                _loaded.popitem(last=False)
    return program, functions


def key_after_passes(key: Key | Uncacheable, reader: WeightReader) -> Key | Uncacheable:
    """The key with the weights that the passes have read."""
    if isinstance(key, Uncacheable):
        return key
    if reader.ran_host_call and any(isinstance(n, HostCall) for n in nested_nodes(key.graph)):
        return Uncacheable("a pass has read the result of a host call, whose code no key covers")
    return key.with_weights(reader.digests)


def likeliest_key(key: Key, weights: Mapping[int, Array]) -> Key:
    """The key under which the disk has the program, or else the last one that a lookup tries."""
    for complete in _possible_keys(key, weights):
        if read_entry(complete.text):
            break
    return complete


def store(key: Key, program: Program) -> bytes | None:
    """Write the program to the disk. Gives its encoding, or None if it has none."""
    encoded = encode(program, key.graph)
    if encoded and key.dependencies.is_current():
        write_entry(key.text, encoded)
        if key.weights:
            name, listed = _reads_on_disk(key)
            latest = list(key.weights)
            earlier = [positions for positions in listed if positions != latest]
            write_entry(name, json.dumps([latest, *earlier][:_READS_KEPT]).encode())
        remember(key)
    return encoded


def _without_weights(key: Key) -> str:
    return key.with_weights({}).text


def _reads_on_disk(key: Key) -> tuple[str, list[list[int]]]:
    name = digest(("weights read", _without_weights(key)))
    return name, json.loads(read_entry(name) or b"[]")


def _possible_keys(key: Key, weights: Mapping[int, Array]) -> Iterator[Key]:
    """First the key as it is, so that a hit costs nothing more if no pass reads a weight."""
    yield key
    text = key.text
    with _loaded_lock():
        in_memory = [e.positions_read for e in _loaded.values() if e.key_without_weights == text]
    digests: dict[int, str] = {}
    for positions in dict.fromkeys(map(tuple, in_memory + _reads_on_disk(key)[1])):
        for position in set(positions) - digests.keys():
            digests[position] = digest_of_array(weights[position])
        yield key.with_weights({position: digests[position] for position in positions})
