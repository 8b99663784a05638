"""The name under which pickled classifiers of release 0.1.0 look for their scatters."""

from jaxcl.stats.scatter import Scatter

__all__ = ["Scatter"]
