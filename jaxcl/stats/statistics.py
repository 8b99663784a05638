"""To be removed."""

from jaxcl.stats.summary import Statistics as Statistics
