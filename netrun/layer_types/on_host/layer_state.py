"""Chooses the attributes of a user's layer that a copy of its net can take."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from netrun.logs import log


class _Trial(pickle.Pickler):
    """Finds whether an object can be pickled, and whether it holds an array that a blob has lent."""

    lent = False

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            self.lent |= isinstance(getattr(part.base, "base", None), memoryview)
            return tuple, ()
        # netrun's own objects need no trial, and may lead back to the layer.
        ours = any(kind.__module__.startswith("netrun.") for kind in type(part).__mro__)
        return (tuple, ()) if ours else NotImplemented


def copyable(attributes: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The attributes that can be pickled and hold no blob's array. A copy has the others from its own `setup`."""
    taken = {}
    for name, value in attributes.items():
        trial = _Trial(io.BytesIO())
        try:
            trial.dump(value)
        except Exception as error:  # whatever the user's objects raise
            if not callable(value):
                log.warning("In the copy, %s.%s starts afresh: %s", owner, name, error)
        else:
            if not trial.lent:
                taken[name] = value
    return taken
