"""The flags that several commands take, by subject."""
