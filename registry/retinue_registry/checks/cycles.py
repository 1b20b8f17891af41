"""Finding cycles in a call graph. The search does not recurse, so a chain of calls may be of any length."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def find_cycles(graph: Mapping[Vertex, Iterable[Vertex]]) -> Iterator[list[Vertex]]:
    """Yield cycles that share no vertex, each as a path that ends at its first vertex.

    Not every cycle is found, but a graph that has cycles yields at least one.
    """
    done: set[Vertex] = set()
    for start in graph:
        path = {} if start in done else {start: iter(graph[start])}
        while path:
            vertex = next(reversed(path))
            following = next((target for target in path[vertex] if target not in done), None)
            if following is None:
                done.add(path.popitem()[0])
            elif following in path:
                loop = [following]
                while following in path:
                    loop.append(path.popitem()[0])
                done.update(loop)
                yield loop[::-1]
            else:
                path[following] = iter(graph.get(following, ()))
