"""What follows from a net's definition alone: its wiring, its ops and shapes, and the nets derived from it."""
