"""lowbit in Hugging Face's transformers. Importing this lets `from_pretrained` open lowbit's packed folders."""

from lowbit.integrations.transformers import quantizer  # noqa: F401
from lowbit.integrations.transformers.callback import LowbitCallback
from lowbit.integrations.transformers.config import LowbitConfig

__all__ = ["LowbitCallback", "LowbitConfig"]
