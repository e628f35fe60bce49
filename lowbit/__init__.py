"""Train PyTorch models with 8-bit, FP8 and 4-bit optimizer state and weights."""

from lowbit import optim, released_paths  # noqa: F401
from lowbit.checkpoint import load_checkpoint, save_checkpoint
from lowbit.checkpoint.packed_file import load_safetensors, save_safetensors
from lowbit.checkpoint.plain import dequantize_state_dict, full_precision_state_dict
from lowbit.checkpoint.torchao_file import load_torchao_file
from lowbit.conversion import dequantize_, quantize_
from lowbit.insight.diagnosis import diagnose
from lowbit.insight.report import memory_report
from lowbit.integrations import apply_recipe
from lowbit.nn import filters
from lowbit.nn.gradients import quantize_gradients_
from lowbit.nn.loss import linear_cross_entropy
from lowbit.optim.converted import quantize_optimizer_
from lowbit.optim.hooks.backward import step_in_backward
from lowbit.planning.models import plan
from lowbit.pretrained.export import export_pretrained
from lowbit.pretrained.load import load_pretrained
from lowbit.pretrained.merge import merge_adapter
from lowbit.tensor import QuantizedGradient, QuantizedState, QuantizedTensor, QuantizedWeight
from lowbit.tensor.weight import quantize

__version__ = "0.1.0"
__all__ = [
    "QuantizedGradient",
    "QuantizedState",
    "QuantizedTensor",
    "QuantizedWeight",
    "apply_recipe",
    "dequantize_",
    "dequantize_state_dict",
    "diagnose",
    "export_pretrained",
    "filters",
    "full_precision_state_dict",
    "linear_cross_entropy",
    "load_checkpoint",
    "load_pretrained",
    "load_safetensors",
    "load_torchao_file",
    "memory_report",
    "merge_adapter",
    "optim",
    "plan",
    "quantize",
    "quantize_",
    "quantize_gradients_",
    "quantize_optimizer_",
    "save_checkpoint",
    "save_safetensors",
    "step_in_backward",
]
