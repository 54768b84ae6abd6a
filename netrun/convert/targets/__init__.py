"""The formats that a net is exported to, and the vocabulary that they share."""
