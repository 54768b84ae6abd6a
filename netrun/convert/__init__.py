"""Nets and weights to and from other formats."""
