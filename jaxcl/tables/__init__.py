"""From a classifier's table, with its categories, gaps and text, to features.

`reading` turns a table into *rows*: floats, with NaN for a gap, a hash for a category, and each
text's embedding at the end. Rows do not depend on what else was learned, so they are what is hashed
into folds and what is kept. An `Encoding`, which grows with the categories, makes features of them.
"""
