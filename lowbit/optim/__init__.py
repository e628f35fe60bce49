"""Optimizers that hold their state in 8-bit, FP8 or 4-bit form."""

from lowbit.optim.adam import Adam4bit, Adam8bit, AdamFp8, AdamW4bit, AdamW8bit, AdamWFp8
from lowbit.optim.ademamix import AdEMAMix8bit
from lowbit.optim.lion import Lion4bit, Lion8bit, LionFp8
from lowbit.optim.muon import Muon4bit, Muon8bit, MuonFp8
from lowbit.optim.paged import PagedAdam8bit, PagedAdamW8bit, PagedAdEMAMix8bit, PagedLion8bit
from lowbit.optim.sgd import SGD4bit, SGD8bit, SGDFp8
from lowbit.optim.torchao_names import CPUOffloadOptimizer, _AdamW

__all__ = [
    "AdEMAMix8bit",
    "Adam4bit",
    "Adam8bit",
    "AdamFp8",
    "AdamW4bit",
    "AdamW8bit",
    "AdamWFp8",
    "CPUOffloadOptimizer",
    "Lion4bit",
    "Lion8bit",
    "LionFp8",
    "Muon4bit",
    "Muon8bit",
    "MuonFp8",
    "PagedAdEMAMix8bit",
    "PagedAdam8bit",
    "PagedAdamW8bit",
    "PagedLion8bit",
    "SGD4bit",
    "SGD8bit",
    "SGDFp8",
    "_AdamW",
]
