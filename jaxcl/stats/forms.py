"""To be removed."""

from jaxcl.stats.moments import Dense as Dense
from jaxcl.stats.moments import Ragged as Ragged
