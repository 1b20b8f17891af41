import re
from itertools import combinations
from random import Random

import pytest

from retinue._http.console.definitions import graph
from retinue_registry.sources import Catalog, CodeLayer
from retinue_registry.versioning.call_graph import CallGraph
from tests.support.sources import agent


@pytest.mark.parametrize("seed", range(30))
async def test_no_box_is_on_another_or_on_a_line(seed):
    random, names = Random(seed), [f"a{number}" for number in range(25)]
    # A custom source is not validated, so its agents may call in a loop.
    callees = [names if seed % 3 == 0 else names[at + 1 :] for at in range(25)]
    agents = [
        agent(name, *random.sample(own, min(len(own), random.randrange(4))))
        for name, own in zip(names, callees, strict=True)
    ]
    catalog = Catalog([CodeLayer({one.name: one for one in agents})])

    picture = graph.lay_out((await CallGraph.of(catalog, await catalog.all())).calls)

    assert len(picture.edges) > 15
    assert all(
        one.x != other.x or abs(one.y - other.y) >= graph.HEIGHT for one, other in combinations(picture.nodes, 2)
    )
    lanes = [(int(x), int(y)) for edge in picture.edges for x, y in re.findall(r" (\d+) (\d+)H", edge.path)]
    assert not [
        lane for lane in lanes for node in picture.nodes if lane[0] == node.x and 0 <= lane[1] - node.y <= graph.HEIGHT
    ]
