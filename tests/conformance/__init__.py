"""The promises that every estimator keeps, tested through public behaviour alone.

To put a new estimator under these tests, add it to `CONFIGURATIONS` in `configurations.py`.
"""
