"""DeepLab's layer that saves blobs for MATLAB."""

from typing import Any

from netrun.errors import require
from netrun.extras import extra
from netrun.formats.datasets.lists import read_names
from netrun.formats.files import resolve
from netrun.formats.outputs import writing
from netrun.layer_types.base import ANY
from netrun.layer_types.on_host.host import Blobs, HostLayer


class MatWrite(HostLayer):
    """Saves bottom i of every `period`th pass as `data` in PREFIX NAME _blob_i.mat, with its axes in reverse order.

    NAME is iter_N, or the first word of the pass's line of `source`, less its last `strip` characters.
    """

    bottoms, tops = (1, ANY), (0, 0)
    options = ("mat_write_param",)
    writes_files = True

    def setup(self) -> None:
        require(self.param.period >= 1 and self.param.strip >= 0, "period must be at least 1, and strip at least 0")
        self._passes = 0

    def open(self) -> None:
        p, self._save = self.param, extra("scipy.io").savemat
        lines = read_names(resolve(p.source, self.context.path)) if p.source else []
        self._names = [line.split()[0][: -p.strip or None] for line in lines]

    def progress(self) -> Any:
        return self._passes

    def resume(self, progress: Any) -> None:
        self._passes = progress

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        p, done = self.param, self._passes
        self._passes += 1
        if done % p.period:
            return
        require(not p.source or done < len(self._names), f"{p.source} has names for only {len(self._names)} passes")
        name = self._names[done] if p.source else f"iter_{done}"
        for index, blob in enumerate(bottom):
            with writing(f"{p.prefix}{name}_blob_{index}.mat") as place, place.open("wb") as file:
                self._save(file, {"data": blob.data.reshape(blob.shape + (1,) * (4 - len(blob.shape))).T})
