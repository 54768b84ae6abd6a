"""Divides a training net's batches among the ranks."""

import math

from netrun.data.batches import Share
from netrun.errors import located, require
from netrun.formats import schema
from netrun.layer_types.data.inputs import MemoryData
from netrun.layer_types.data.source import Source
from netrun.layer_types.on_host.host import HDF5Output, HostLayer
from netrun.net import Net


def stretch(count: int, rank: int, size: int) -> range:
    """The rank's part of so many things. Earlier ranks get the larger parts."""
    return range(-(-count * rank // size), -(-count * (rank + 1) // size))


def own_batch(net: Net) -> int:
    """The first axis of the first layer's first top."""
    return next((side for top in net.wiring.layers[0].tops for side in net.blobs[top].shape), 1)


def divide(net: Net, rank: int, size: int, split: bool) -> Share:
    """Give the net its rows of batches that are `size` times as large as it declares, or with `split` as large."""
    if size == 1:
        return Share()
    share = _split(net, rank, size) if split else Share(rank, 1, size)
    for wired in net.wiring.layers:
        require(not isinstance(wired.layer, HDF5Output), f"{wired.place}: several ranks cannot write one file")
        wired.layer.share = share
        if isinstance(wired.layer, Source):
            wired.layer.loader.divide(share)
        elif split and not wired.bottoms:
            for blob in filter(lambda blob: blob.shape, map(net.blobs.__getitem__, wired.tops)):
                blob.reshape(len(share.rows(blob.shape[0])[0]), *blob.shape[1:])
    if split:
        net.reshape()
    return share


def _split(net: Net, rank: int, size: int) -> Share:
    for wired in net.wiring.layers:
        with located(wired.place):
            require(
                wired.bottoms or not isinstance(wired.layer, HostLayer | MemoryData),
                "--split-batch cannot divide its batches; give it each rank's batch size instead",
            )
            loss = wired.layer.definition.loss_param
            require(
                not wired.layer.is_loss or schema.enum_name(loss, "normalization") != "NONE",
                "--split-batch averages the ranks' losses, but this is a sum; normalize it, and raise loss_weight",
            )
    batches = [layer.loader.batch_size for layer in net.wiring.of_type(Source)] or [own_batch(net)]
    parts = math.gcd(*batches)  # several data layers must be divided in the same proportions
    require(
        parts >= size,
        f"{net.path}: --split-batch cannot divide a batch of {' and '.join(map(str, batches))} among {size} ranks",
    )
    own = stretch(parts, rank, size)
    return Share(own.start, len(own), parts, parts)
