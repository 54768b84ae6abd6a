"""The ops, and the passes that turn a list of them into a plan for a backend."""
