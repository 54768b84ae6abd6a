"""Lets a module offer names that are imported only when a script asks for them."""

import pkgutil
from collections.abc import Callable
from typing import Any

# What pycaffe's modules import for their own use, and scripts then take from them, as in `caffe.io.skimage`.
_IMPORTED = {
    "L": "netrun:layers",
    "OrderedDict": "collections:OrderedDict",
    "_Net_batch": "netrun:Net._batch",
    "caffe": "netrun",
    "caffe_pb2": "netrun.pycaffe.proto.caffe_pb2",
    "izip_longest": "itertools:zip_longest",
    "np": "numpy",
    "os": "os",
    "protobuf": "google.protobuf",
    "pydot": "pydot",
    "resize": "skimage.transform:resize",
    "six": "six",
    "skimage": "skimage",
    "zoom": "scipy.ndimage:zoom",
}


def on_request(module: str, names: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module. Each of `names` is another library's, or else one of netrun's own."""

    def find(name: str) -> Any:
        if name not in names.split():
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_IMPORTED.get(name, f"netrun:{name.replace('_Net_', 'Net.')}"))

    return find
