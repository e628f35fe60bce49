"""Tells the layers below what they have to know about other libraries, by name."""

from lowbit.compat import CALLERS, Caller, Need
from lowbit.nn.filters import LINEAR_CLASSES

CALLERS += [
    Caller(Need.PLAIN_STATE_DICT, "transformers", "save_pretrained and the Trainer write safetensors"),
    Caller(Need.PLAIN_STATE_DICT, "peft", "save_pretrained writes modules_to_save as safetensors"),
    Caller(Need.PLAIN_STATE_DICT, "accelerate", "save_state writes safetensors"),
    Caller(Need.PLAIN_STATE_DICT, "safetensors", "save_model can write only plain tensors"),
    Caller(Need.PLAIN_STATE_DICT, "huggingface_hub", "save_torch_model writes safetensors"),
    Caller(Need.APPARENT_STATE_DICT, "accelerate.utils.fsdp_utils", "the other ranks receive into the apparent dtype"),
    Caller(Need.QUANTIZED_STATE_DICT, "accelerate.big_modeling", "cpu_offload and dispatch_model keep it for later"),
    Caller(Need.QUANTIZED_STATE_DICT, "accelerate.hooks", "the hooks only count its entries"),
    Caller(Need.QUANTIZED_STATE_DICT, "accelerate.utils.modeling", "it reads only the keys", "check_device_map"),
    Caller(Need.RAW_VALUES, "accelerate.utils.offload", "weights go to the disk through NumPy", "offload_weight"),
    Caller(Need.DISTINCT_ADDRESS, "accelerate", "under FSDP2, prepare tells parameters apart by their addresses"),
    Caller(Need.STORAGE_ERROR, "safetensors", "save_file would fail with a word about invalid storages"),
]

LINEAR_CLASSES.add(("transformers", "Conv1D"))  # GPT-2's linear layer, whose weight is transposed
