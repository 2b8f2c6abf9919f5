"""Order a graph's nodes so that updates can happen in place."""

import collections
import heapq
from collections.abc import Sequence

from treadle.ir import Control, Graph, Node, Value
from treadle.ir._graphs._overwriting import overwritten, storage_of


def updates_between(old: Value, new: Value) -> list[Node]:
    """The nodes that hand the memory of `old` on to `new`, if there is such a chain."""
    chain = []
    while (new := storage_of(new)) is not old:
        bases = overwritten(new.node)
        if isinstance(new.node, Control) or len(bases) != 1 or len(new.node.types) != 1:
            return []
        chain.append(new.node)
        new = bases[0]
    return chain


def readers_first(graph: Graph) -> Sequence[Node]:
    """The graph's own order, except that an update waits for the other readers of its base.

    It stops waiting when nothing else can run, as when such a reader also needs the update.
    """
    nodes = graph.nodes
    wanted = {node: {*map(storage_of, found)} for node in nodes if (found := overwritten(node))}
    if not wanted:
        return nodes
    position = {node: k for k, node in enumerate(nodes)}
    unfinished = collections.defaultdict[Value, set[Node]](set)  # the readers of each storage
    users = collections.defaultdict[Node, set[Node]](set)
    missing = {}
    for node in nodes:
        producers = {value.node for value in node.inputs} & position.keys()
        missing[node] = len(producers)
        for producer in producers:
            users[producer].add(node)
        for value in node.inputs:
            unfinished[storage_of(value)].add(node)

    def must_wait(node: Node) -> bool:
        return any(len(unfinished[storage]) > 1 for storage in wanted.get(node, ()))

    ready = [position[node] for node in nodes if not missing[node]]
    waiting: set[Node] = set()
    order = []
    while ready or waiting:
        if not ready:
            node = min(waiting, key=position.__getitem__)
            waiting.remove(node)
        elif must_wait(node := nodes[heapq.heappop(ready)]):
            waiting.add(node)
            continue
        order.append(node)
        for storage in {*map(storage_of, node.inputs)}:
            unfinished[storage].discard(node)
            if len(unfinished[storage]) == 1 and (last := unfinished[storage] & waiting):
                waiting -= last
                heapq.heappush(ready, position[last.pop()])
        for user in users[node]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, position[user])
    return order
