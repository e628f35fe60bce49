"""Programs that between them use every codec, rule and kind of master."""

from unittest import mock

import torch
from helpers import make_params, train

from lowbit import quantize_optimizer_
from lowbit.formats.affine import GGUF_FORMATS
from lowbit.formats.catalog import FP32_CODEC, RESIDUAL_CODECS, gradient_encoding, state_encoding, weight_encoding
from lowbit.formats.codec import Encoding
from lowbit.formats.schemes import WeightFormat
from lowbit.kernels.library import conversions, residuals, row_rounding
from lowbit.kernels.program import record
from lowbit.optim.adam import AdamRule
from lowbit.optim.converted.recording import tape_kernel
from lowbit.optim.lion import LionRule
from lowbit.optim.sgd import SGDRule
from lowbit.optim.step.step_kernel import StepKernel

BF16, FP16, FP32, GRADIENT = torch.bfloat16, torch.float16, torch.float32, gradient_encoding("8bit")
AVERAGE = Encoding(FP32_CODEC, 64)


def with_residual(format, bits):
    codec, block_size, _ = weight_encoding(format)
    return Encoding(RESIDUAL_CODECS[codec, bits], block_size)


def published(*format):
    codec, block_size, _ = WeightFormat(*format).storage((256, 256), BF16).encoding
    return Encoding(RESIDUAL_CODECS[codec, 8], block_size)


def adamw(format, weight, grad, master=None, amsgrad=False, **options):
    moments = {"exp_avg": True, "exp_avg_sq": False} | ({"max_exp_avg_sq": False} if amsgrad else {})
    state = {key: FP32 if format == "fp32" else state_encoding(format, signed) for key, signed in moments.items()}
    masters = {"master_weight": master} if master else {}
    return record(StepKernel(AdamRule(amsgrad, False), **options), weight=weight, grad=grad, **state, **masters)


def recorded(cls):
    """The kernel that a class's second step becomes."""
    optimizer = train(quantize_optimizer_(cls(make_params([(16, 256)])), "8bit"), 1)
    with mock.patch.object(tape_kernel, "run_all") as run:
        train(optimizer, 1)
    return run.call_args.args[0]


class _Unknown(torch.optim.NAdam):
    def step(self, closure=None):
        super().step()


PROGRAMS = {
    "recorded": recorded(_Unknown),
    "adamw": adamw("fp8", FP32, FP32),
    "split masters": adamw("8bit", BF16, BF16, torch.int16),
    "masters": adamw("4bit", weight_encoding("nf4"), FP16, FP32),
    "sgd": record(
        StepKernel(SGDRule(True, True), can_skip=True),
        weight=BF16,
        grad=BF16,
        momentum_buffer=state_encoding("8bit", True),
        master_weight=torch.int8,
    ),
    "lion": record(
        StepKernel(LionRule(), True), weight=weight_encoding("fp4"), grad=FP32, exp_avg=state_encoding("fp8", True)
    ),
    "int12": adamw("4bit", weight_encoding("int12"), GRADIENT, multiplies_gradient=True, can_skip=True),
    "fp8 residual": adamw("fp8", with_residual("fp8", 4), BF16),
    "nvfp4": adamw("4bit", published("nvfp4"), GRADIENT),
    "q3_k": record(conversions._round_stochastically, target=GGUF_FORMATS["q3_k"], source=FP32),
    "q5_k": record(conversions._round_stochastically, target=GGUF_FORMATS["q5_k"], source=BF16),
    "zero points": record(conversions._round_stochastically, target=published("int4", "row", True), source=FP32),
    "nf4 residual": record(conversions._round_stochastically, target=with_residual("nf4", 8), source=AVERAGE),
    "new residual": record(residuals._randomize, weight=with_residual("fp4", 8)),
    "new master": record(residuals._reconcile, weight=with_residual("int8", 4), master=FP32),
    "accumulate": record(conversions._add_stochastically, target=GRADIENT, source=BF16),
    "encode": record(conversions._round_stochastically, target=state_encoding("4bit", None), source=FP32),
    "row scales": record(row_rounding.find_scales, target=weight_encoding("int8", 128), source=BF16),
    "row codes": record(row_rounding.round_to_scales, target=weight_encoding("fp8"), source=weight_encoding("int12")),
    "decode": record(conversions._round_to_nearest, target=BF16, source=weight_encoding("int8")),
}
