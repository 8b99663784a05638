"""Turn what users give (arrays, data frames, dicts and table files) into arrays.

A classifier's input becomes *rows*: a matrix of floats, with NaN for a gap, a hash for a category,
and the embedding of each text at the end. Rows do not depend on what else was learned, so they can
be hashed into folds, and kept. `features.encoding` then turns rows into features.

| Module | Job |
| --- | --- |
| `rows` | any input of a classifier -> rows. Start here. |
| `schema` | what a model remembers of its columns |
| `kinds` | judge what a column holds |
| `numbers`, `categories`, `sentences` | parse numbers; name categories; embed text |
| `frames`, `dicts` | data frames of any library; single rows as dicts |
| `faults` | errors that carry a row and a column |
| `batch`, `votes` | labels, ids and weights; the votes of experts |
| `readers` | a table file -> chunks of cells |
| `inputs`, `roles` | a chunk -> features or votes; a chunk -> labels, ids or weights |
"""
