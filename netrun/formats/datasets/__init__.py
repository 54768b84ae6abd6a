"""The files that hold data: databases, archives, lists and images."""
