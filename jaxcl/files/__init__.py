"""Models as files: saving, loading and checking them, in every format."""
