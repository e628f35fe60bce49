"""Layers whose weight is computed from other parameters."""

import pytest
import torch
from helpers import relative_error
from torch import nn
from torch.nn.utils import parametrizations, prune

import lowbit

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
KINDS = {  # with the name of the parameter that holds the weight's values
    "weight norm": (parametrizations.weight_norm, "parametrizations.weight.original1"),
    "legacy weight norm": (nn.utils.weight_norm, "weight_v"),
    "spectral norm": (parametrizations.spectral_norm, "parametrizations.weight.original"),
    "legacy spectral norm": (nn.utils.spectral_norm, "weight_orig"),
    "pruning": (lambda layer: prune.random_unstructured(layer, "weight", 0.3), "weight_orig"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_quantized_first", [False, True])
def test_the_values_are_quantized_and_train_and_a_gain_stays_plain(kind, is_quantized_first, tmp_path):
    if is_quantized_first and torch.__version__ < "2.4" and kind != "weight norm":
        pytest.skip("it takes any subclass of Parameter for a lazy one, and raises")
    (add, name), inputs = KINDS[kind], torch.randn(2, 16, 9)

    def trained(quantize):
        torch.manual_seed(1)
        layer = nn.Conv1d(16, 32, 9)
        for action in (quantize, add) if is_quantized_first else (add, quantize):
            action(layer)
        optimizer = torch.optim.AdamW(layer.parameters())
        for _ in range(3):
            layer(inputs).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return layer

    layer, twin = trained(lambda layer: lowbit.quantize_(layer, "int12")), trained(id)
    assert [own for own, x in layer.named_parameters() if isinstance(x, lowbit.QuantizedWeight)] == [name]
    assert relative_error(layer(inputs), twin(inputs)) < 0.02
    pytest.importorskip("safetensors.torch").save_model(layer, tmp_path / "file")
