"""`ContinualClassifier`: its store of statistics, and the rules built from it."""
