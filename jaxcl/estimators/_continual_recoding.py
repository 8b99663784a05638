"""A classifier's statistics as its encoding changes: indicators come and go, and fills move."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxcl._host.limits import check_limit
from jaxcl.features import FourierMap
from jaxcl.features.encoding import Encoding
from jaxcl.stats import gaps
from jaxcl.stats.gaps import Gaps, Values
from jaxcl.tables.rows import check_encodings

if TYPE_CHECKING:
    from jaxcl.estimators.continual_state import Learned


def gaps_of(learned: "Learned") -> Gaps:
    """Where its store has them."""
    encoding, filled = learned.encoding, learned.encoding.filled
    return Gaps(
        np.array(filled, int),
        np.array([learned.columns.width + encoding.flags[column] for column in filled], int),
        np.array([encoding.fill.get(column, 0) for column in filled], float),
    )


def recoded(learned: "Learned", encoding: Encoding) -> "Learned":
    """With another's indicators, and its own fills. Those that are new were zero so far."""
    old, filled = learned.encoding, encoding.filled
    encoding = replace(encoding, fill={x: old.fill[x] for x in old.fill if x in filled})
    if encoding.indicators == old.indicators:
        return replace(learned, encoding=encoding)
    if learned.projection[0]:
        raise ValueError(
            "random_features needs numbers without gaps. For categories or gaps use rule='kernel'."
        )
    more = len(encoding.indicators) - len(old.indicators)
    check_limit("features", learned.stores[-1].features + more, "Each category is one.")
    # A column that had only gaps, and turns out to hold categories, must become zero.
    turned = [column in encoding.categories for column in old.filled]
    learned = with_fill(learned, np.where(turned, 0, gaps_of(learned).fill))
    places, lifted = encoding.places_in(old, learned.columns.width), learned.lifted
    if lifted and lifted.store:
        waves = np.arange(learned.store.features, lifted.store.features)
        lifted = replace(lifted, store=lifted.store.with_columns(np.r_[places, waves]))
    return replace(
        learned, encoding=encoding, store=learned.store.with_columns(places), lifted=lifted
    )


def with_fill(learned: "Learned", fill: np.ndarray) -> "Learned":
    """With these values in the gaps of its `filled` columns."""
    if not len(fill):
        return learned
    own = gaps_of(learned)
    encoding = replace(
        learned.encoding, fill=dict(zip(own.columns.tolist(), fill.tolist(), strict=True))
    )
    return replace(learned, encoding=encoding, store=gaps.refilled(learned.store, own, fill))


def settled(learned: "Learned", *more: Values, fixed: FourierMap | None = None) -> "Learned":
    """With each gap at the mean of its values and `more`; or where a kernel's map is centred."""
    if not learned.encoding.filled:
        return learned
    own, fixed = gaps_of(learned), fixed or (learned.lifted.map if learned.lifted else None)
    if fixed:
        return with_fill(learned, np.asarray(fixed.centre, float)[own.columns])
    return with_fill(learned, gaps.mean_of(Values.in_store(learned.store, own), *more))


def alike(ours: "Learned", theirs: "Learned") -> tuple["Learned", "Learned"]:
    """Both, with the encoding of all their rows."""
    encoding = theirs.encoding
    if ours.store.parts:
        check_encodings(ours.columns, ours.encoding, encoding)
        encoding = ours.encoding.joined(encoding)
    ours, theirs = recoded(ours, encoding), recoded(theirs, encoding)
    if not encoding.filled:
        return ours, theirs
    fixed = ours.lifted and (ours.lifted.map or (theirs.lifted and theirs.lifted.map))
    ours = settled(ours, Values.in_store(theirs.store, gaps_of(theirs)), fixed=fixed or None)
    return ours, with_fill(theirs, gaps_of(ours).fill)


def pruned(learned: "Learned") -> "Learned":
    """Without the indicators that none of its rows has any longer."""
    old, width = learned.encoding, learned.columns.width
    if not old.indicators:
        return learned
    shares = np.array([part.mean[width:] for part in learned.store.parts.values()])
    used = shares.max(0) > gaps.NOTHING
    encoding = Encoding(
        tuple(each for each, stays in zip(old.indicators, used, strict=True) if stays),
        frozenset(x for x, at in old.flags.items() if (shares[:, at] >= 1 - gaps.NOTHING).all()),
    )
    return settled(recoded(learned, encoding))
