"""Every usual saver writes the state dict of a model with quantized weights, and gets the same values."""

import weakref

import accelerate
import huggingface_hub
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import assert_same, exact, through_file, train
from pretrained_models import load, new_model, published, trainer_for
from safetensors.torch import load_file
from torch import nn

import lowbit
from lowbit.integrations.transformers import LowbitConfig
from lowbit.tensor.entry import StateDictEntry


def trained(kind="llama", format="nf4", dtype=torch.bfloat16, **options):
    model = lowbit.quantize_(new_model(kind, dtype), format, lambda *_: True, preserve_init=bool(options))
    train(lowbit.optim.AdamW8bit(model.parameters(), lr=1e-4, **options), 2).zero_grad()
    return model


def matrices(state):
    return {name: exact(x) for name, x in state.items() if x.dim() == 2 and "lm_head" not in name}


def by_accelerate(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model)
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder)
    assert_same(load_file(folder / "state/model.safetensors"), load_file(folder / "model.safetensors"))


def by_dcp(model, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=True)
    plain = {name: torch.zeros(x.shape) for name, x in model.state_dict().items()}
    dcp.load(plain, checkpoint_id=folder, no_dist=True)
    return plain


def untied(state):
    return {name: value for name, value in state.items() if "lm_head" not in name}


SAVERS = {
    "torch.save": lambda model, _: through_file(model.state_dict()),
    "numpy": lambda model, _: {k: torch.tensor(np.array(x.float())) for k, x in model.state_dict().items()},
    "save_file": lambda model, at: safetensors.torch.save_file(untied(model.state_dict()), at / "model.safetensors"),
    "a pickle, converted": lambda model, at: safetensors.torch.save_file(
        untied(through_file(model.state_dict())), at / "model.safetensors"
    ),
    "save_model": lambda model, at: safetensors.torch.save_model(model, at / "model.safetensors"),
    "hub": lambda model, at: huggingface_hub.save_torch_model(model, at),
    "save_pretrained": lambda model, at: model.save_pretrained(at),
    "state_dict=": lambda model, at: model.save_pretrained(at, state_dict=model.state_dict()),
    "the class's own": lambda model, at: type(model).save_pretrained(model, at),
    "accelerate": by_accelerate,
    "dcp": by_dcp,
}
OVERRIDES = {
    "none": lambda state: state,
    "cpu": lambda state: type(state)((name, value.cpu()) for name, value in state.items()),
    "clones": lambda state: {name: value.detach().clone().contiguous() for name, value in state.items()},
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("override", OVERRIDES)
@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("tied", {"master_weight_bits": 32})])
def test_each_saver_writes_the_exact_values(kind, options, saver, override, tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        def state_dict(self, *args, **kwargs):
            return OVERRIDES[override](super().state_dict(*args, **kwargs))

    model = trained(kind, **options)
    expected, model.__class__ = matrices(dict(model.named_parameters())), Mine
    found = SAVERS[saver](model, tmp_path) or load_file(tmp_path / "model.safetensors")
    found.setdefault("model.embed_tokens.weight", found.get("lm_head.weight"))
    assert_same(matrices(found), expected)


def test_a_pickle_is_small_and_a_wrapper_changes_nothing(tmp_path):
    model = trained()
    torch.save(model.state_dict(), tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 1.8 * model.num_parameters()
    safetensors.torch.save_model(nn.ModuleDict({"inner": torch.compile(model)}), tmp_path / "wrapped")
    found = {name.partition("_orig_mod.")[2]: x for name, x in load_file(tmp_path / "wrapped").items()}
    assert_same(matrices(found), matrices(model.state_dict()))


def test_an_entry_is_an_alias_and_is_never_stale():
    layer = lowbit.quantize_(nn.Linear(128, 64, bias=False), "int8")
    state = layer.state_dict()
    safetensors.torch.save(state)
    state["weight"].fill_(0.5)
    assert_same(
        [exact(layer.weight), safetensors.torch.load(safetensors.torch.save(state))["weight"]],
        [torch.full((64, 128), 0.5)] * 2,
    )
    assert type(nn.Parameter(state["weight"])) is lowbit.QuantizedWeight


@pytest.mark.parametrize("origin", ["plain", "quantized"])
@pytest.mark.parametrize("given", ["none", "own", "other"])
def test_under_a_recipe_save_pretrained_writes_what_is_served(origin, given, tmp_path):
    config = LowbitConfig("int4") if origin == "quantized" else None
    model, other = (load(published(tmp_path, seed=seed), config) for seed in range(2))
    for each in (model, other):
        lowbit.apply_recipe(trainer_for(each, tmp_path / "run"), "smallest")
        train(lowbit.optim.AdamW8bit(each.parameters()), 1)
    source = other if given == "other" else model
    model.save_pretrained(
        tmp_path / "saved", state_dict=None if given == "none" else OVERRIDES["cpu"](source.state_dict())
    )
    assert_same(dict(load(tmp_path / "saved").state_dict()), dict(lowbit.dequantize_state_dict(source.state_dict())))


def test_a_second_trainer_keeps_the_first_ones_masters(tmp_path):
    model = load(published(tmp_path), LowbitConfig("nf4"))
    for rate in (3e-3, 0.0):
        before, trainer = matrices(model.state_dict()), trainer_for(model, tmp_path / "run", save_strategy="no")
        trainer.args.learning_rate = rate
        lowbit.apply_recipe(trainer, "safest")
        trainer.train()
    assert_same(matrices(model.state_dict()), before)


def test_an_adapter_is_saved_and_loaded_without_decoding_its_base(tmp_path, monkeypatch):
    base = lowbit.quantize_(new_model(), "nf4")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    monkeypatch.setattr(lowbit.QuantizedTensor, "dequantize", None)
    model.save_pretrained(tmp_path)
    peft.PeftModel.from_pretrained(lowbit.quantize_(new_model(), "nf4"), tmp_path)
    lowbit.quantize_(new_model(), "nf4").load_adapter(tmp_path)


def test_save_pretrained_holds_one_weight_at_a_time(tmp_path, monkeypatch):
    model = lowbit.quantize_(new_model(num_hidden_layers=4), "nf4")
    counts, alive, decode = [], weakref.WeakValueDictionary(), StateDictEntry.dequantize

    def counting(*args):
        alive[len(counts)] = values = decode(*args)
        counts.append(len(alive))
        return values

    monkeypatch.setattr(StateDictEntry, "dequantize", counting)
    monkeypatch.setattr(StateDictEntry, "_in_memory", None)  # which would keep the values
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert (len(counts), max(counts)) == (28, 1)
    assert max(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < 310_000
    assert_same(load(tmp_path).state_dict(), lowbit.full_precision_state_dict(model))


@pytest.mark.parametrize("is_safe", [True, False])
def test_diffusers_saves_and_loads(is_safe, tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    model = kind(num_attention_heads=2, attention_head_dim=64, num_layers=1, sample_size=8)
    lowbit.quantize_(model, "fp8", lowbit.filters.matrices).save_pretrained(tmp_path, safe_serialization=is_safe)
    again = lowbit.quantize_(kind.from_pretrained(tmp_path), "fp8", lowbit.filters.matrices)
    assert_same(again.state_dict(), model.state_dict())
