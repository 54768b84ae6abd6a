"""A net in memory: its storage, its plans, and the passes that run over them."""
