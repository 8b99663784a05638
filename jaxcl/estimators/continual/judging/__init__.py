"""Choosing, calibrating and forecasting from held-out folds, with no rows."""
