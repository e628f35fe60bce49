"""The only code that knows Hugging Face's libraries. Importing this package imports none of them."""

from lowbit.integrations import registry

__all__ = ["registry"]
