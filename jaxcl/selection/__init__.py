"""Choosing a rule's settings, its temperature and its forecast from held-out folds. Private.

Rules are scored on kept rows, or else on *surrogates*:
 made-up rows with a fold's statistics.
Everything here is a pure function of NumPy arrays, except the descent in `weighting`.
"""
