import numpy as np

from tests.helpers import conv, in_place, layer, norm, pool, source


def random_net(seed):
    """Branches, joins and in-place chains, over blobs of one shape."""
    random = np.random.default_rng(seed)
    channels = int(random.choice([3, 8, 20]))
    text, blobs = "force_backward: true\n" + source("x", 3, channels, 6, 5), ["x"]
    for index in range(8):
        top, (first, second) = f"b{index}", random.choice(blobs[-3:], 2)
        shared = 'param { name: "w" } param { name: "b" }'
        text += random.choice(
            [
                conv(first, top, channels, "kernel_size: 3 pad: 1"),
                conv(first, top, channels, "kernel_size: 1", shared),
                conv(first, top, channels, f"kernel_size: 3 pad: 1 group: {channels}"),
                layer("Eltwise", f"{first} {second}", top),
                layer("Eltwise", f"{first} {second} {blobs[-1]}", top),
                layer("Concat", f"{first} {second}", top + "j") + conv(top + "j", top, channels, "kernel_size: 1"),
                pool(first, top, "pool: AVE kernel_size: 3 pad: 1"),
                layer("LRN", first, top),
                layer("TanH", first, top, "loss_weight: 0.5"),
            ]
        )
        steps = [
            in_place("ReLU", top),
            in_place("Dropout", top),
            in_place("Sigmoid", top),
            in_place("TanH", top) + norm(top),
        ]
        text += "".join(random.choice(steps, random.integers(3), replace=False))
        blobs.append(top)
    return text
