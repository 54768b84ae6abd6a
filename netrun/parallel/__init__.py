"""Training on several ranks: one communicator interface, and starting the ranks."""
