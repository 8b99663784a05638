"""Long sweeps and simulations, in chunks."""

from jaxcl.runners._sweep import sweep

__all__ = ["sweep"]
