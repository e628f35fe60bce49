"""Scenarios of `load_pretrained` straight into shards."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.common import assert_equal_on_all_ranks, exact, line, push, scenario
from helpers import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import lowbit
from lowbit import compat
from lowbit.optim import AdamW8bit

CASES = {  # the model, the folder's format and layout, and the format to load it in
    "plain": ("tied", None, None, None),
    "converted": ("ragged", None, None, "int12"),
    "short rows": ("uneven", None, None, "nf4"),
    "int4": ("llama", "int4", "compressed-tensors", None),
    "nvfp4": ("tied", "nvfp4", "compressed-tensors", None),
    "experts": ("mixtral", "int4", "compressed-tensors", None),
    "gpt-oss": ("gpt-oss", "mxfp4", "mxfp4", None),
    "bitsandbytes": ("llama", "nf4", "bitsandbytes", None),
    "packed": ("llama", "fp8", "packed", None),
}


def folder_for(path, name):
    pytest.importorskip("transformers")
    from pretrained_models import new_model

    kind, format, layout, _ = CASES[name]
    model = new_model(kind, torch.bfloat16)
    if layout in (None, "packed"):
        model.save_pretrained(path / "in")  # only rank 0 writes
        dist.barrier()
    if layout == "packed":
        lowbit.load_pretrained(path / "in", format).save_pretrained(path / "packed")
        dist.barrier()
        return path / "packed"
    if layout:
        chosen = (lambda _, name: name.endswith("experts")) if layout == "mxfp4" else None
        lowbit.export_pretrained(lowbit.quantize_(model, format, chosen), path / "in", layout)
    return path / "in"


@scenario(CASES, worlds=[3])
def shards_are_those_of_the_whole_model_and_export_as_it_does(path, name):
    from pretrained_models import logits

    folder = folder_for(path, name)
    sharded, whole, later = (lowbit.load_pretrained(folder, CASES[name][3], mesh=x) for x in (line(), None, None))
    for module in (*(x for x in later.modules() if type(x).__name__ in later._no_split_modules), later):
        fully_shard(module, mesh=line())
    assert_same(*({key: compat.local(x).detach() for key, x in each.named_parameters()} for each in (sharded, later)))
    if name not in ("short rows", "packed", "converted"):
        for each, model in (("sharded", sharded), ("whole", whole)):
            lowbit.export_pretrained(model, path / each)
        assert (path / "sharded/model.safetensors").read_bytes() == (path / "whole/model.safetensors").read_bytes()
    assert_same(*(exact(push(each, AdamW8bit(each.parameters(), lr=1e-2), 3)) for each in (sharded, later)))
    assert_same(logits(sharded), logits(later))


@scenario([False, True], worlds=[2])
def a_head_in_the_file_is_tied_only_if_it_equals_the_embedding(path, differs):
    pytest.importorskip("transformers")
    from pretrained_models import logits, new_model

    model = new_model("tied", torch.bfloat16)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[-1] += differs
    model.save_pretrained(path)
    dist.barrier()
    sharded = lowbit.load_pretrained(path, mesh=line())
    assert (sharded.lm_head.weight is sharded.model.embed_tokens.weight) != differs
    assert_same(logits(sharded), logits(model.eval()))


@scenario(["plain", "converted", "int4"], worlds=[2])
def only_one_whole_matrix_is_alive_at_a_time(path, name):
    from lowbit.pretrained.load.source import Source

    folder, load, alive = folder_for(path, name), Source.load, []

    def watched(source, *arguments):
        assert sum(each() is not None for each in alive) <= 1
        if (tensor := load(source, *arguments)).dim() > 1:
            alive.append(weakref.ref(getattr(tensor, "codes", tensor).untyped_storage()))
        return tensor

    with mock.patch.object(Source, "load", watched):
        lowbit.load_pretrained(folder, CASES[name][3], mesh=line())
    assert len(alive) >= 8


@scenario(worlds=[2])
def replicas_get_one_new_head_and_options_reach_fully_shard(path):
    import transformers

    folder, mesh = folder_for(path, "int4"), init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(dist.get_rank())
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    cls = transformers.AutoModelForSequenceClassification
    model = lowbit.load_pretrained(folder, None, cls, mesh=mesh, shard_options=options)
    assert_equal_on_all_ranks(exact((model, None)))
    assert model.score.weight.to_local().any()
    for wrong, message in [
        ({"mesh": 2}, "must be a DeviceMesh"),
        ({"shard_options": options}, "Pass mesh too"),
        ({"mesh": mesh, "device_map": "cpu"}, "without a device_map"),
        ({"mesh": mesh, "shard_options": {"policy": 1}}, "takes mp_policy"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            lowbit.load_pretrained(folder, **wrong)


@scenario(worlds=[2])
def blocks_that_run_down_the_columns_are_not_cut(path):
    pytest.importorskip("transformers")
    from pretrained_models import new_model

    new_model("gpt2").save_pretrained(path)
    dist.barrier()
    with pytest.raises(NotImplementedError, match="Train it unsharded"):
        lowbit.load_pretrained(path, "int4", mesh=line())


@scenario(worlds=[2])
def a_router_that_stays_in_fp32_trains_in_shards(path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(**sizes, first_k_dense_replace=0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    dist.barrier()
    tokens, losses = torch.arange(8)[None], []
    for model in (lowbit.load_pretrained(path, "int8", mesh=each) for each in (line(), None)):
        assert model.model.layers[0].mlp.gate.e_score_correction_bias.dtype == torch.float32
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
    assert_same(*(each.detach() for each in losses))
