"""The commands. Every module here is imported, which registers its own."""
