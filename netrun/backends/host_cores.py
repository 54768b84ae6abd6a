"""How many of the host's cores this process may use."""

from netrun.system import usable_cores as usable_cores
