"""What several commands share in showing their results."""
