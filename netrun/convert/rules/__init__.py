"""How each op and layer is written in a Target's vocabulary. Importing a module registers its rules."""

from netrun.convert.rules import arithmetic, detection, forks, recurrent, shapes, windows

__all__ = ["arithmetic", "detection", "forks", "recurrent", "shapes", "windows"]
