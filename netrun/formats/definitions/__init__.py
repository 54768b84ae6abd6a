"""The prototxt files that define nets and solvers."""
