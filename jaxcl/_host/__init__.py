"""What the host code shares: atomic files, byte sizes and ids."""
