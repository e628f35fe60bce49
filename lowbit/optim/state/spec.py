"""How an optimizer declares a tensor of state that has its parameter's shape."""

from typing import NamedTuple

STEP = "step"
MASTER = "master_weight"
ROUNDING_STEP = "rounding_step"  # keys the noise of a converted optimizer, since not every class counts its steps
STATE_DTYPES = "state_dtypes"  # by key, for a converted class that keeps 16-bit state
ALIASES = "state_aliases"  # which tensors of a converted class's state are views of others
OWN_KEYS = (ROUNDING_STEP, MASTER, STATE_DTYPES, ALIASES)  # those that a stock optimizer does not know


class StateSpec(NamedTuple):
    # False spends the sign bit on precision, and never rounds a positive value to zero. None decides for each block.
    signed: bool | None = True
    initial: float = 0.0
    exact: bool = False  # stays in FP32 unless `state_formats` names it, as copies of the weights should
