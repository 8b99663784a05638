"""The estimator for streams that drift."""
