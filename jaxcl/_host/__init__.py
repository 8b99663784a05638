"""What the host code shares: atomic files, limits, ids, warnings and the terminal."""
