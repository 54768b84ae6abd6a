"""The files that hold weights and a solver's state."""
