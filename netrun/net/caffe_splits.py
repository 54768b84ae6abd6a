"""A net's layers and blobs as Caffe lists them, which scripts index into.

Caffe puts a Split layer after every top that has several readers. Here those are only names: a split's tops are the
very blob that it splits.
"""

from collections import Counter
from typing import NamedTuple

from netrun.net.definition.wiring import NAMELESS, Wiring


class ListedLayer(NamedTuple):
    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    layers: range  # the wired layer that it is; for a split, an empty range just after the one that it follows


def list_layers(wiring: Wiring) -> list[ListedLayer]:
    makers: dict[str, tuple[int, int]] = {}
    read: list[list[tuple[int, int]]] = []  # for each layer's bottoms: the (layer, top) that made it
    for index, wired in enumerate(wiring.layers):
        read.append([makers[name] for name in wired.bottoms])
        makers.update((name, (index, slot)) for slot, name in enumerate(wired.tops))
    readers = Counter(maker for bottoms in read for maker in bottoms)

    listed: list[ListedLayer] = []
    unread: dict[tuple[int, int], list[str]] = {}  # the tops of each split that no layer has taken yet
    for index, wired in enumerate(wiring.layers):
        layer, tops = wired.layer, [name for name in wired.tops if name != NAMELESS]
        bottoms = [
            unread[maker].pop(0) if maker in unread else name
            for name, maker in zip(wired.bottoms, read[index], strict=True)
        ]
        listed.append(ListedLayer(layer.name, layer.type, bottoms, tops, range(index, index + 1)))
        for slot, top in enumerate(tops):
            weighted = any(layer.definition.loss_weight[slot : slot + 1])  # a stated weight counts as a reader
            if (count := readers[index, slot] + weighted) > 1:
                name = f"{top}_{layer.name}_{slot}_split"
                copies = [f"{name}_{copy}" for copy in range(count)]
                listed.append(ListedLayer(name, "Split", [top], copies, range(index + 1, index + 1)))
                unread[index, slot] = copies[weighted:]
    return listed
