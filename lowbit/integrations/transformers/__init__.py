"""lowbit in Hugging Face's transformers. Importing this lets `from_pretrained` open lowbit's packed folders."""

from lowbit import compat

compat.require_library("transformers", "trainers")  # before an older release fails on one of these imports

from lowbit.integrations.transformers.callback import LowbitCallback  # noqa: E402
from lowbit.pretrained.load import quantizer  # noqa: E402, F401
from lowbit.pretrained.load.config import LowbitConfig  # noqa: E402

__all__ = ["LowbitCallback", "LowbitConfig"]
