"""Optimizers that hold their state in 8-bit, FP8 or 4-bit form."""

from lowbit.optim.adam import Adam4bit, Adam8bit, AdamFp8, AdamW4bit, AdamW8bit, AdamWFp8
from lowbit.optim.lion import Lion4bit, Lion8bit, LionFp8
from lowbit.optim.sgd import SGD4bit, SGD8bit, SGDFp8

__all__ = [
    "Adam4bit",
    "Adam8bit",
    "AdamFp8",
    "AdamW4bit",
    "AdamW8bit",
    "AdamWFp8",
    "Lion4bit",
    "Lion8bit",
    "LionFp8",
    "SGD4bit",
    "SGD8bit",
    "SGDFp8",
]
