"""Optimizers that hold their state in 8-bit, FP8 or 4-bit form."""

from lowbit.optim.adam import Adam4bit, Adam8bit, AdamFp8, AdamW4bit, AdamW8bit, AdamWFp8
from lowbit.optim.ademamix import AdEMAMix8bit
from lowbit.optim.lion import Lion4bit, Lion8bit, LionFp8
from lowbit.optim.muon import Muon4bit, Muon8bit, MuonFp8
from lowbit.optim.sgd import SGD4bit, SGD8bit, SGDFp8

__all__ = [
    "AdEMAMix8bit",
    "Adam4bit",
    "Adam8bit",
    "AdamFp8",
    "AdamW4bit",
    "AdamW8bit",
    "AdamWFp8",
    "Lion4bit",
    "Lion8bit",
    "LionFp8",
    "Muon4bit",
    "Muon8bit",
    "MuonFp8",
    "SGD4bit",
    "SGD8bit",
    "SGDFp8",
]
