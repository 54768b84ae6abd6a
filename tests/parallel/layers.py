"""Python layers for the tests of several ranks."""

import json
import os
import time
from pathlib import Path

import netrun
from netrun import system
from netrun.data import threads


class Gain(netrun.Layer):
    """Learns one factor, which each rank starts differently."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 1 + netrun.solver_rank()

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum()
        bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Census(Gain):
    """Notes the cores that any of its rank's threads may run on."""

    def forward(self, bottom, top):
        super().forward(bottom, top)
        of_threads = (os.sched_getaffinity(int(task.name)) for task in Path("/proc/self/task").glob("*"))
        found = {"allowed": sorted(set(system.allowed_cores()).union(*of_threads)), "decoders": threads.CORES}
        Path(f"cores-{netrun.solver_rank()}").write_text(json.dumps(found))


class Trouble(Gain):
    """At the eighth pass rank 1 does what param_str says, while rank 0 is busy for a minute."""

    passes = 0

    def setup(self, bottom, top):
        super().setup(bottom, top)
        Path(f"pid-{os.getpid()}").touch()

    def forward(self, bottom, top):
        super().forward(bottom, top)
        self.passes += 1
        if self.passes == 8 and self.param_str:
            if netrun.solver_rank() == 0:
                time.sleep(60)
                Path("waited").touch()
            elif self.param_str == "raise":
                raise ValueError("a layer's own mistake")
            else:
                os.kill(os.getpid(), 9)
