"""Gaussian rules on cell statistics, and how they are judged without a validation set. Private."""
