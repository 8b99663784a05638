"""The state that learning starts from: a blank one, or the last, with any map that it shares."""

from dataclasses import replace
from typing import Any

from jaxcl._host.limits import check_limit
from jaxcl.estimators.continual_options import Options
from jaxcl.estimators.continual_state import Learned
from jaxcl.features import FourierMap
from jaxcl.stats.kernel import FEATURES, Lifted
from jaxcl.stats.sample import Sample
from jaxcl.stats.store import Store
from jaxcl.tables.schema import Schema


def columns(learned: Learned | None, options: Options, feature_map: Any) -> Schema | None:
    """Those that rows must have, if that is settled."""
    if feature_map is None:
        return learned.columns if learned else None
    if not isinstance(feature_map, FourierMap):
        kind = type(feature_map).__name__
        raise ValueError(f"feature_map must be a model's feature_map_, not a {kind}")
    if learned.lifted is None if learned else options.rule != "kernel":
        raise ValueError("feature_map needs rule='kernel'")
    if learned is None:
        return Schema(len(feature_map.names), feature_map.names) if feature_map.names else None
    return learned.columns


def with_text_of(other: Schema, columns: Schema, options: Options) -> Schema:
    """The columns of a model that has learned nothing, and is to merge another."""
    if (other.text is None) != (options.text is None):
        raise ValueError("the models differ in which columns hold text")
    return replace(columns, text=other.text)


def state(
    learned: Learned | None, columns: Schema, options: Options, feature_map: FourierMap | None
) -> Learned:
    """Ready for rows with these columns."""
    learned = learned or _blank(columns, options)
    if feature_map is None or learned.lifted is None:
        return learned
    own, names = learned.columns, feature_map.names
    if own.width != len(feature_map.centre) or (own.names and names and own.names != names):
        raise ValueError("feature_map is for other columns than this model's, or in another order")
    lifted = learned.lifted.fixed(feature_map, learned.encoding, options.budget)
    return learned if lifted is learned.lifted else replace(learned, lifted=lifted)


def _blank(columns: Schema, options: Options) -> Learned:
    count, seed, is_kernel = (
        int(options.random_features),
        int(options.seed),
        options.rule == "kernel",
    )
    advice = "Reduce them first, for instance by a random projection."
    check_limit("features", columns.width + (count or FEATURES * is_kernel), advice)
    lifted, count = (Lifted(count, seed), 0) if is_kernel else (None, count)
    store = Store(columns.width + count, int(options.folds), "cell", int(options.rank))
    sample = Sample(int(options.keep_rows))
    return Learned(columns, store, (count, seed), sample=sample, lifted=lifted)
