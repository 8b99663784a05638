"""How `evaluate` scores a classifier: `tally` counts its results, and `layout` words them."""

from jaxcl.cli.scoring.layout import arrange, error_text, judge
from jaxcl.cli.scoring.tally import Tally, with_interval

__all__ = ["Tally", "arrange", "error_text", "judge", "with_interval"]
