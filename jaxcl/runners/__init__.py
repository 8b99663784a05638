"""Long sweeps and simulations, in chunks."""

from jaxcl.runners._sweep import sweep
from jaxcl.runners._users import UserResults, simulate_users

__all__ = ["UserResults", "simulate_users", "sweep"]
