"""The 8-bit optimizers under names that kohya's scripts accept. They look in bitsandbytes for any that ends in "8bit".

--optimizer_type lowbit.integrations.kohya.AdamW
"""

from lowbit.optim import Adam8bit as Adam
from lowbit.optim import AdamW8bit as AdamW
from lowbit.optim import AdEMAMix8bit as AdEMAMix
from lowbit.optim import Lion8bit as Lion
from lowbit.optim import PagedAdamW8bit as PagedAdamW
from lowbit.optim import PagedLion8bit as PagedLion
from lowbit.optim import SGD8bit as SGD

__all__ = ["SGD", "AdEMAMix", "Adam", "AdamW", "Lion", "PagedAdamW", "PagedLion"]
