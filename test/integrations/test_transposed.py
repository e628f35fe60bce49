"""Weights that a layer has as (inputs, outputs), and that a file quantizes along the inputs."""

import copy
import pickle

import peft
import published_folders
import pytest
import torch
from golden.write_whole_models import EXPERTS, OPTIMIZERS
from helpers import ROOT, assert_same, drift, exact, relative_error, through_file, train
from pretrained_models import TOKENS, logits, new_model, published
from safetensors.torch import load_file

import lowbit
import lowbit.integrations.transformers

GOLDEN = ROOT / "test/golden/v3/whole"


@pytest.fixture(params=["gpt-oss", "gpt2"])
def open_model(request, tmp_path):
    if request.param == "gpt2":
        return lambda: lowbit.load_pretrained(published(tmp_path, "gpt2"), "int4")
    published_folders.gpt_oss(tmp_path)
    return lambda: lowbit.load_pretrained(tmp_path, dtype=torch.float32)


def quantized(model):
    return [param for param in model.parameters() if isinstance(param, lowbit.QuantizedWeight)]


def test_each_parameter_has_the_shape_that_its_model_defines(open_model):
    model = open_model()
    plain = type(model)(model.config).eval()
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(logits(model), logits(plain))
    for each in (model, plain):
        each(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*([param.grad for param in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("has_quantized_gradients", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lowbit.optim.AdamW8bit,
        lambda params: lowbit.optim.AdamW8bit(params, master_weight_bits=32),
        lambda params: lowbit.optim.Muon8bit(params, lr=0.02),
        torch.optim.AdamW,
        lambda params: lowbit.quantize_optimizer_(torch.optim.RMSprop(params, lr=1e-3), "8bit"),
    ],
)
@pytest.mark.filterwarnings("ignore:lowbit's master weights start")
def test_it_trains_as_a_plain_weight_and_resumes_exactly(open_model, build, has_quantized_gradients, tmp_path):
    def run(model, optimizer, steps):
        for step in steps:
            signs = torch.Generator().manual_seed(step)
            optimizer.zero_grad()
            sum(
                (x * torch.randn(x.shape, generator=signs)).sum() for x in optimizer.param_groups[0]["params"]
            ).backward()
            optimizer.step()
        return [exact(param) for param in optimizer.param_groups[0]["params"]]

    models = [open_model() for _ in range(3)]
    for model in models if has_quantized_gradients else ():
        lowbit.quantize_gradients_(model)
    for weight in quantized(models[0]):
        lowbit.tensor.access.start_residual(weight)
    runs, start = [(model, build(quantized(model))) for model in models], list(map(exact, quantized(models[0])))
    twins = [torch.nn.Parameter(each.clone()) for each in start]
    assert drift(run(*runs[0], range(3)), run(None, build(twins), range(3)), start) < 0.06
    lowbit.save_checkpoint(tmp_path / "run", *runs[0])
    lowbit.load_checkpoint(tmp_path / "run", *runs[1])
    for target, source in zip(runs[2], runs[0]):
        target.load_state_dict(through_file(source.state_dict()))
    assert_same([run(*each, range(3, 6)) for each in runs[1:]], [run(*runs[0], range(3, 6))] * 2)


@pytest.mark.parametrize("target", ["gate_up_proj", "down_proj"])
@pytest.mark.filterwarnings("ignore:lowbit rounds quantized weights again")
@torch.no_grad()
def test_a_lora_on_experts_acts_merges_and_exports_as_on_plain_ones(target, tmp_path):
    def adapted(model):
        config = peft.LoraConfig(r=4, target_modules=[], target_parameters=[f"mlp.experts.{target}"])
        model = peft.get_peft_model(model, config)
        torch.manual_seed(1)
        for param in (each for each in model.parameters() if each.requires_grad):
            param.normal_(std=0.15)
        return model

    published_folders.gpt_oss(tmp_path)
    model, name = lowbit.load_pretrained(tmp_path, dtype=torch.float32), f"model.layers.0.mlp.experts.{target}"
    plain, start = new_model("gpt-oss"), exact(model.get_parameter(name))
    plain.load_state_dict(model.state_dict())
    model, plain = adapted(model), adapted(plain)
    assert relative_error(logits(model), logits(plain)) < 1e-5
    lowbit.export_pretrained(lowbit.merge_adapter(model, [TOKENS]), tmp_path / "merged")
    merged = lowbit.load_pretrained(tmp_path / "merged").get_parameter(name)
    assert drift([merged], [plain.merge_and_unload().get_parameter(name)], [start]) < 0.35  # transposed, it is 1.4


def assert_as_saved(name, model, optimizer=None):
    expected = load_file(GOLDEN / "expected.safetensors")
    assert_same(
        [exact(model.get_parameter(each)) for each in EXPERTS], [expected[f"{name} {each}"] for each in EXPERTS]
    )
    for each in EXPERTS if optimizer else ():
        state = optimizer.state[model.get_parameter(each)]
        found = state["momentum_buffer" if name == "stock" else "exp_avg"]
        assert_same(exact(found).bfloat16(), expected[f"{name} state {each}"])


@pytest.mark.parametrize(
    ("name", "route"), [*((name, "state dicts") for name in OPTIMIZERS), ("masters", "checkpoint")]
)
def test_a_run_from_format_3_opens_with_its_square_weights_the_right_way_round(name, route):
    model = lowbit.load_pretrained(GOLDEN / "published")
    optimizer = OPTIMIZERS[name]([model.get_parameter(each) for each in EXPERTS])
    if route == "checkpoint":
        lowbit.load_checkpoint(GOLDEN / "checkpoint", model, optimizer)
    else:
        for target, saved in zip((model, optimizer), torch.load(GOLDEN / f"{name}.pt", weights_only=True)):
            target.load_state_dict(saved)
    optimizer.step()  # without gradients
    assert_as_saved(name, model, optimizer)
    train(optimizer, 2)


def test_a_packed_folder_and_a_whole_pickle_from_format_3_open_too(tmp_path):
    with (GOLDEN / "transposed.pickle").open("rb") as file:
        models = [
            lowbit.load_pretrained(GOLDEN / "packed"),
            pickle.load(file),
            lowbit.load_pretrained(GOLDEN / "published"),
        ]
    models[2].load_state_dict(load_file(GOLDEN / "packed/model.safetensors"))  # as the Trainer resumes
    models[0].save_pretrained(tmp_path)
    for model in (*models, lowbit.load_pretrained(tmp_path), copy.deepcopy(models[1])):
        assert_as_saved("lowbit", model)


def test_other_whole_pickles_from_format_3_open_and_save(tmp_path):
    with (GOLDEN / "models.pickle").open("rb") as file:
        models = pickle.load(file)
    for number, model in enumerate(models):
        model.save_pretrained(tmp_path / str(number))
        name = "model.layers.0.mlp.up_proj.weight"
        saved = lowbit.load_pretrained(tmp_path / str(number)).get_parameter(name)
        assert_same(exact(saved), model.get_parameter(name).dequantize())
