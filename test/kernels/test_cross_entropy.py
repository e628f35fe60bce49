"""The loss's kernels. With TRITON_INTERPRET=1 and LOWBIT_BACKEND=triton this tests the GPU's."""

import pytest
import torch

from lowbit.kernels.library import cross_entropy
from lowbit.nn.loss import token_statistics

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("scale", "softcap", "has_bias"), [(1.0, None, False), (1.3, 4.0, True)])
def test_losses_entropies_and_their_gradients_are_pytorchs(scale, softcap, has_bias, monkeypatch):
    monkeypatch.setattr("lowbit.nn.loss.logits_per_slab", lambda _: 16 * 1100)
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(4, 16), (2500, 16), (2500,)]]
    hidden, weight, bias = inputs if has_bias else (*inputs[:2], None)
    logits = torch.nn.functional.linear(hidden, weight, bias).double() * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    targets = torch.cat([logits.argmax(1)[:1], torch.tensor([0, 1100, 2499], device=DEVICE)])
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    expected = losses.float(), torch.distributions.Categorical(logits=logits).entropy().float()

    *found, is_top = token_statistics(hidden, weight, bias, targets, scale, softcap)
    gradients = [torch.autograd.grad((x + 0.3 * y).sum(), inputs[: 2 + has_bias]) for x, y in (found, expected)]
    torch.testing.assert_close((*found, *gradients[0]), (*expected, *gradients[1]), rtol=1e-4, atol=2e-5)
    assert softcap or is_top.tolist() == (logits.argmax(1) == targets).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masked_classes_count_for_nothing_and_a_nan_is_not_hidden(dtype):
    products, targets = torch.randn(3, 1500).to(DEVICE, dtype), torch.full((3,), 1400, device=DEVICE)
    products[0, :1300], products[1, 7] = -torch.inf, torch.nan
    start = cross_entropy.no_statistics(products)
    found = torch.ops.lowbit.add_statistics(products, None, targets, 0, 1.0, 0.0, start, False)
    torch.testing.assert_close(found[0], products.float().logsumexp(1), equal_nan=True)
