"""How a long job tells its caller how far it is."""

from collections.abc import Callable

Progress = Callable[[float, float], None]  # takes how much is done, and how much there is in all
