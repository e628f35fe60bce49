"""What other libraries' savers decode of a model that `quantize_` has converted."""

import io
import weakref

import peft
import pytest
import torch
from helpers import assert_same
from pretrained_models import load, new_model

import lowbit
from lowbit.tensor.deferred import DeferredValues


@pytest.fixture
def decodes(monkeypatch):
    """For each weight that is decoded for a saver, how many decoded ones are then alive."""
    counts, alive, decoded = [], weakref.WeakValueDictionary(), DeferredValues.decode

    def counting(self):
        alive[len(counts)] = values = decoded(self)
        counts.append(len(alive))
        return values

    monkeypatch.setattr(DeferredValues, "decode", counting)
    return counts


def test_an_adapter_is_saved_and_loaded_without_decoding_its_base(decodes, tmp_path, monkeypatch):
    base = lowbit.quantize_(new_model(), "nf4")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    monkeypatch.setattr(lowbit.QuantizedTensor, "dequantize", None)
    model.save_pretrained(tmp_path)
    peft.PeftModel.from_pretrained(lowbit.quantize_(new_model(), "nf4"), tmp_path)
    lowbit.quantize_(new_model(), "nf4").load_adapter(tmp_path)
    assert decodes == []


def test_save_pretrained_holds_one_weight_at_a_time(decodes, tmp_path, monkeypatch):
    monkeypatch.setattr(DeferredValues, "_decoded", None)  # which would keep the values
    model = lowbit.quantize_(new_model(num_hidden_layers=4), "nf4")
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(decodes) == 28
    assert max(decodes) == 1
    assert_same(load(tmp_path).state_dict(), lowbit.full_precision_state_dict(model))


def test_deferred_values_act_as_plain_ones():
    weight = lowbit.quantize(torch.randn(8, 128).bfloat16(), "nf4")
    expected, file = weight.dequantize(torch.float32), io.BytesIO()
    torch.save(DeferredValues(weight), file)
    assert b"lowbit" not in file.getvalue()
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected)
    assert_same(torch.stack([DeferredValues(weight)])[0], expected)
    assert_same(torch.from_numpy(DeferredValues(weight).numpy()), expected)
    assert_same(torch.empty(0).set_(DeferredValues(weight).untyped_storage()), expected.flatten())


@pytest.mark.parametrize("is_safe", [True, False])
def test_diffusers_saves_and_loads(is_safe, tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    model = kind(num_attention_heads=2, attention_head_dim=64, num_layers=1, sample_size=8)
    lowbit.quantize_(model, "fp8", lowbit.filters.matrices).save_pretrained(tmp_path, safe_serialization=is_safe)
    again = lowbit.quantize_(kind.from_pretrained(tmp_path), "fp8", lowbit.filters.matrices)
    assert_same(again.state_dict(), model.state_dict())
