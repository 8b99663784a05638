"""What a classifier keeps of its rows, within a memory budget, and how rules read it."""
