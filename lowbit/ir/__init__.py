"""The language in which codecs and update rules are written once, for all back ends."""

from lowbit.ir.expr import *
from lowbit.ir.functions import *
from lowbit.ir.operations import *
