"""Which weights are converted, and that experts decode only what they use."""

import pytest
import torch
from helpers import assert_same
from torch import nn

import lowbit
from lowbit.tensor import quantized

matrices = lowbit.filters.matrices


def converted(model):
    return sorted(name for name, param in model.named_parameters() if isinstance(param, lowbit.QuantizedWeight))


def mixture_of_experts(family="Qwen3Moe", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **counts, num_experts=16, num_local_experts=16, **options
    )
    return getattr(transformers, f"{family}ForCausalLM")(config)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "GptOss", "GraniteMoe"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_matrices_takes_experts_and_leaves_routers_and_a_tied_head(family, is_tied):
    model = lowbit.quantize_(mixture_of_experts(family, tie_word_embeddings=is_tied), "int12", matrices)
    plain = [
        name
        for name, p in model.named_parameters()
        if p.dim() > 1 and "bias" not in name and name not in converted(model)
    ]
    assert [model.get_parameter(name).shape for name in plain] == [(64, 64), (16, 64)]  # the embedding and the router
    assert isinstance(model.lm_head.weight, lowbit.QuantizedWeight) != is_tied


def test_matrices_can_be_part_of_another_filter():
    model = nn.ModuleDict({"table": nn.Embedding(8, 8), "conv": nn.Conv2d(8, 8, 3), "up": nn.ConvTranspose1d(8, 8, 2)})
    model.update({name: nn.Linear(8, 8) for name in ("head", "gate", "skipped")})
    model["head"].weight = model["table"].weight
    lowbit.quantize_(model, "int8", lambda module, name: matrices(module, name) and name != "skipped")
    assert converted(model) == ["conv.weight", "gate.weight", "up.weight"]  # a gate without experts is no router


@pytest.mark.parametrize("format", ["int12", "int8", "nf4"])
@pytest.mark.parametrize(("head", "is_head"), [("classifier", True), ("fc", True), ("head", True), ("last", False)])
def test_heads_stay_plain_with_8_bits_or_fewer(format, head, is_head):
    block = nn.ModuleDict({"fc": nn.Linear(16, 64), "output": nn.Linear(64, 16)})
    model = lowbit.quantize_(nn.ModuleDict({"block": block, head: nn.Linear(16, 4), "drop": nn.Dropout()}), format)
    heads = [] if is_head and format != "int12" else [f"{head}.weight"]
    assert converted(model) == ["block.fc.weight", "block.output.weight", *heads]


def test_the_default_says_when_it_leaves_out_most_of_a_model():
    model = nn.Sequential(nn.Embedding(99, 16), nn.Linear(16, 16))
    with pytest.warns(UserWarning, match=r"\d\d% of this model, such as '0.weight'. Pass a filter_fn"):
        lowbit.quantize_(model, "int8")
    assert converted(model) == ["1.weight"]
    lowbit.quantize_(model, "int12", lambda _, name: name == "1")  # a user's own choice gets no warning


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts_decode_only_the_slices_in_use(implementation, monkeypatch):
    model, tokens = mixture_of_experts(experts_implementation=implementation), torch.randint(64, (1, 2))
    lowbit.quantize_(model, "int12", lambda _, name: name.endswith("experts"))
    plain = mixture_of_experts(experts_implementation=implementation)
    plain.load_state_dict(lowbit.dequantize_state_dict(model.state_dict()))
    rows, decode = [], quantized.decode

    def counting(packed, *args):
        rows.append(packed.layout.rows)
        return decode(packed, *args)

    monkeypatch.setattr(quantized, "decode", counting)
    monkeypatch.setattr("lowbit.kernels.library.few_rows.FEWEST_ELEMENTS", 1 << 30)  # that kernel decodes nothing
    losses = [each(tokens, labels=tokens).loss for each in (model, plain)]
    sum(losses).backward()
    assert 0 < max(rows) <= 4  # of sixteen: two tokens choose two each
    assert_same(*losses)
    assert_same(*([param.grad for param in each.parameters()] for each in (model, plain)))


def test_indexing_rows_is_that_of_a_plain_tensor():
    weight, chosen = lowbit.quantize(torch.randn(5, 3, 67), "int12"), torch.tensor([[4, -1], [-5, 2]])
    assert_same(weight[chosen] + 0, weight.dequantize()[chosen])
    assert_same(weight.index_select(0, chosen[:1, 0]) + 0, weight.dequantize()[4:])
    with pytest.raises(IndexError):
        weight[torch.tensor([5])]
