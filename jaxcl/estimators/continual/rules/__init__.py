"""The rules that a classifier can predict with, each built on demand from its storage."""
