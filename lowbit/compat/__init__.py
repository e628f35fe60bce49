"""Every branch on PyTorch's version and every use of its private API, each with its reason."""

from lowbit.compat.autograd import *
from lowbit.compat.callers import *
from lowbit.compat.dtensor import *
from lowbit.compat.fsdp1 import *
from lowbit.compat.imports import *
from lowbit.compat.libraries import *
from lowbit.compat.modules import *
from lowbit.compat.openmp import *
from lowbit.compat.operators import *
from lowbit.compat.optimizers import *
from lowbit.compat.replicas import *
from lowbit.compat.safe_globals import *
from lowbit.compat.scaled_mm import *
from lowbit.compat.tensors import *
from lowbit.compat.version import *
