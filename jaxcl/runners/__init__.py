"""Run experiments that are too large for memory, a chunk at a time.

`sweep` evaluates a function over a grid of its arguments. `simulate_users` simulates any number of
users, and can be stopped and taken up again.
"""

from jaxcl.runners._sweep import sweep
from jaxcl.runners._users import UserResults, simulate_users
from jaxcl.runners._users import mistakes_of as mistakes_of

__all__ = ["UserResults", "simulate_users", "sweep"]
