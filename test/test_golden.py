"""What every released format version saved still opens, whole."""

import hashlib
import json
import pickle
import pickletools

import pytest
import torch
from expecttest import assert_expected_inline
from golden.write import WEIGHT_FORMATS, build, build_converted, contents, decoded
from helpers import ROOT, assert_same, drift, exact, train
from safetensors import safe_open
from safetensors.torch import load_file

import lowbit
from lowbit import compat
from lowbit.formats.catalog import CODECS
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.formats.mixed import MixedCodec
from lowbit.kernels.backends import use_backend
from lowbit.kernels.library.conversions import decode
from lowbit.kernels.packed import Packed
from lowbit.tensor import access, serial


@pytest.fixture(params=[1, 2, 3])
def version(request):
    return request.param


@pytest.fixture
def folder(version):
    return ROOT / f"test/golden/v{version}"


@pytest.mark.parametrize("route", ["state dicts", "checkpoint"])
def test_a_run_opens_and_continues(version, folder, route):
    (model, optimizer), expected = build(version), torch.load(folder / "expected.pt", weights_only=True)
    if route == "checkpoint":
        assert lowbit.load_checkpoint(folder / "checkpoint", model, optimizer) == {"step": 3}
    else:
        saved = torch.load(folder / "state_dicts.pt", weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        assert_same(decoded(saved["mixed"]), expected["mixed"])
    assert_same(contents(model, optimizer), {part: expected[part] for part in ("weights", "state")})
    assert all(state["step"] == 4 for state in train(optimizer, 1).state.values())


@pytest.mark.parametrize("route", ["state dicts", "checkpoint"])
def test_a_converted_optimizer_opens_and_continues(folder, route):
    (model, optimizer), saved = build_converted(), torch.load(folder / "converted.pt", weights_only=True)
    if route == "checkpoint":
        lowbit.load_checkpoint(folder / "converted", model, optimizer)
    else:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    assert_same(contents(model, optimizer), saved["expected"])
    assert all(state["step"] == state["rounding_step"] == 4 for state in train(optimizer, 1).state.values())


def test_packed_weights_open(version, folder):
    weights, expected = (
        lowbit.load_safetensors(folder / "model.safetensors"),
        torch.load(folder / "expected.pt", weights_only=True),
    )
    for format in WEIGHT_FORMATS[version]:
        assert weights[format].format == format
        assert_same(exact(weights[format]), expected["weights"][format])
        assert_same(weights[format].dequantize(torch.float32), expected.get("shown", expected["weights"])[format])


def test_every_published_codec_opens():
    weights = lowbit.load_safetensors(ROOT / "test/golden/v3/published.safetensors")
    expected = load_file(ROOT / "test/golden/v3/published-values.safetensors")["values"]
    assert sorted(weights) == sorted(
        name for name, codec in CODECS.items() if codec.keeps_scales and codec.version == 3
    )
    with use_backend("reference"):  # compiling a kernel for each would take minutes
        for name, values in zip(sorted(weights), expected, strict=True):
            assert access.operand_of(weights[name]).encoding.codec.name == name
            assert weights[name].block_size == ((2, 16) if "shared" in name else 16)
            assert_same([weights[name].dequantize(), exact(weights[name])], list(values))


def test_every_gguf_codec_opens():
    weights = lowbit.load_safetensors(ROOT / "test/golden/v4/gguf.safetensors")
    expected = load_file(ROOT / "test/golden/v4/gguf-values.safetensors")
    assert weights.keys() == {name for name, codec in CODECS.items() if codec.version == 4 and "+" not in name}
    with use_backend("reference"):
        for name, weight in weights.items():
            assert_same([weight.dequantize(), exact(weight)], list(expected[name]))


def test_the_golden_files_use_every_codec():
    files = [torch.load(path, weights_only=True) for path in (ROOT / "test/golden").glob("v*/state_dicts.pt")]
    stored = [access.operand_of(each) for each in compat.tensors_in(files) if isinstance(each, lowbit.QuantizedTensor)]
    expected = {name for name, codec in CODECS.items() if not codec.keeps_scales} - {"gradient8"}  # no file holds that
    assert {packed.encoding.codec.name for packed in stored} == expected
    for packed in (each for each in stored if isinstance(each.encoding.codec, MixedCodec)):
        assert set((packed.scales[..., 0] < 0).flatten().tolist()) == {True, False}  # blocks of both halves


@pytest.mark.parametrize("name", [name for name in CODECS if isinstance(CODECS[name], MixedCodec)])
def test_the_signed_half_of_a_mixed_codec_is_its_signed_codec(name):
    signed, codes = CODECS[name.split("+")[0]], torch.arange(256, dtype=torch.uint8)[None]
    layout = Layout(1, 256 * 8 // signed.bits)
    mixed = Packed(Encoding(CODECS[name], 512), layout, codes, torch.tensor([[[-1.0, 0.3]]]))
    alone = Packed(Encoding(signed, 512), layout, codes, torch.tensor([[[0.3]]]))
    assert_same(decode(mixed, torch.float32), decode(alone, torch.float32))


def test_a_pickle_of_a_whole_model_and_its_optimizers_opens_and_continues():
    with (ROOT / "test/golden/v1/whole.pickle").open("rb") as file:
        model, optimizers, expected = pickle.load(file)
    assert [type(optimizer).__name__ for optimizer in optimizers] == ["AdamW4bit", "SGD8bit", "LionFp8", "RMSprop"]
    for number, (optimizer, saved) in enumerate(zip(optimizers, expected["saved"])):
        found, name = contents(model, optimizer), f"{number}.weight"
        assert_same([found["state"], found["weights"][name]], [saved["state"], saved["weights"][name]])
    start = list(lowbit.full_precision_state_dict(model, optimizers).values())
    for optimizer in optimizers:
        train(optimizer, 5, start=3)
    weights = lowbit.full_precision_state_dict(model, optimizers).values()
    # The release's own next steps differ only by their rounding noise, which is small beside a master's update.
    for new, old, before in zip(weights, expected["continued"].values(), start):
        assert drift([new], [old], [before]) < 0.15


def test_every_code_keeps_its_value():
    lines = []
    for name, codec in ((name, codec) for name, codec in CODECS.items() if codec.version == 1):
        codes = torch.arange(1 << codec.bits, dtype=torch.uint8)
        stored = codes if codec.bits == 8 else codes[0::2] | codes[1::2] << 4
        scales = torch.tensor([[[2.0**-40, 1.0][-codec.scale_count :]]])
        levels = decode(Packed(Encoding(codec, 256), Layout(1, len(codes)), stored[None], scales), torch.float32)
        finite = levels[levels.isfinite()]
        if codec.scale_count == 2:
            assert (finite.diff() > 0).all()
        digest = hashlib.sha256(repr(levels.tolist()).encode()).hexdigest()[:12]
        lines.append(f"{name}: {len(finite.unique())} levels from {finite.min():g} to {finite.max():g}, {digest}")
    assert_expected_inline(
        "\n".join(lines),
        """\
sqrt8: 255 levels from -16129 to 16129, 67c02695decd
log8: 255 levels from 0 to 1, e44fc5a21197
sqrt8+log8: 255 levels from 0 to 1, e44fc5a21197
e4m3: 253 levels from -448 to 448, 951f825e0d4a
log7: 127 levels from 0 to 1, e91461c05e23
e4m3+log7: 127 levels from 0 to 1, e91461c05e23
sqrt4: 15 levels from -49 to 49, ad68f53e2205
log4: 15 levels from 0 to 1, 3ead4531346e
sqrt4+log4: 15 levels from 0 to 1, 3ead4531346e
e4m3-weight: 253 levels from -448 to 448, 951f825e0d4a
int8: 255 levels from -127 to 127, 0f7805b1d183
nf4: 16 levels from -1 to 1, 0762ede7910f
e2m1: 15 levels from -6 to 6, d076180b016b""",
    )


def test_every_int12_code_keeps_its_value():
    codes = torch.arange(-2048, 2048).view(1, -1)
    high, low = (codes >> 4).to(torch.uint8), (codes & 15).to(torch.uint8)
    buffers = high, torch.full((1, 1, 1), 0.5), low[:, 0::2] | low[:, 1::2] << 4
    levels = decode(Packed(Encoding(CODECS["int12"], 4096), Layout(1, 4096), *buffers), torch.float32)
    assert_same(levels, torch.where(codes[0] == -2048, torch.nan, codes[0] * 0.5))


@pytest.mark.parametrize(("format", "steps", "version"), [("int8", 0, 1), ("int12", 1, 2), ("int8", 1, 3)])
def test_a_file_has_the_oldest_version_that_can_hold_it(tmp_path, format, steps, version):
    model = lowbit.quantize_(torch.nn.Linear(128, 128), format)
    train(torch.optim.AdamW(model.parameters()), steps)
    lowbit.save_checkpoint(tmp_path, model)
    lowbit.save_safetensors(model.state_dict(), tmp_path / "packed")
    assert model.weight.__reduce_ex__(2)[1][0]["format_version"] == version
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == version
    with safe_open(tmp_path / "packed", "pt") as file:
        assert json.loads(file.metadata()["lowbit"])["format_version"] == version


def test_pickles_of_whole_objects_name_only_paths_that_stay():
    model = lowbit.quantize_(torch.nn.Linear(128, 128), "fp8", matmul="int8")
    converted = lowbit.quantize_optimizer_(torch.optim.RMSprop(model.parameters()), "8bit")
    own = [getattr(lowbit.optim, name)(model.parameters()) for name in ("AdamW8bit", "SGD8bit", "Lion8bit")]
    data = pickle.dumps([model, *(train(optimizer, 1) for optimizer in (converted, *own))], protocol=2)
    paths = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL" and name.startswith("lowbit")}
    assert_expected_inline(
        "\n".join(sorted(paths)),
        """\
lowbit.nn.matmul _blank_layer
lowbit.nn.printing Description
lowbit.nn.state_dicts _make_entries
lowbit.nn.state_dicts _round_incoming_weights
lowbit.optim.adam AdamW8bit
lowbit.optim.converted _blank_converted
lowbit.optim.lion Lion8bit
lowbit.optim.sgd SGD8bit
lowbit.tensor rebuild""",
    )


@pytest.mark.parametrize("version", [2, 3])
def test_weights_of_a_packed_folder_open(version, folder):
    expected = torch.load(folder / "expected.pt", weights_only=True)["weights"]
    stored = load_file(folder / "pretrained.safetensors")
    assert stored.keys() == set(WEIGHT_FORMATS[version])
    for format, data in stored.items():
        assert_same(exact(serial.deserialize(data, torch.float32)), expected[format])


RELEASED_PATHS = """
    formats.absmax:E4M3Codec,Int12Codec,LinearCodec formats.codec:Encoding formats.schemes:Scheme,WeightFormat
    formats.tabular:E2M1Codec,NF4Codec integrations.layouts.bitsandbytes:BitsAndBytes
    integrations.layouts.compressed_tensors:CompressedTensors integrations.layouts.fp8:FineGrainedFP8
    integrations.layouts.modelopt:ModelOpt integrations.layouts.mxfp4:GptOssMXFP4 integrations.load.source:Source
    integrations.methods:Method integrations.recipe.saving:_export,_save_in_own_dtype integrations.registry:_footprint
    integrations.saving:save_pretrained integrations.transformers.config:LowbitConfig
    integrations.transformers.quantizer:LowbitQuantizer,_save_pretrained integrations.transposed:_hide,_show
    nn.matmul:_blank_layer nn.printing:Description nn.state_dicts:_decode_for_hugging_face,_round_incoming_weights
    optim.adam:Adam4bit,Adam8bit,AdamFp8,AdamW4bit,AdamW8bit,AdamWFp8 optim.ademamix:AdEMAMix8bit
    optim.converted:_blank_converted optim.lion:Lion4bit,Lion8bit,LionFp8 optim.muon:Muon4bit,Muon8bit,MuonFp8
    optim.paged:PagedAdEMAMix8bit,PagedAdam8bit,PagedAdamW8bit,PagedLion8bit optim.sgd:SGD4bit,SGD8bit,SGDFp8
    optim.torchao_names:_AdamW pretrained.peft_merge:_Merged,_Watch tensor:rebuild
"""


def test_every_path_that_a_released_pickle_names_is_found():
    pytest.importorskip("transformers")
    for module, names in (each.split(":") for each in RELEASED_PATHS.split()):
        for name in names.split(","):
            assert callable(pickle.loads(f"clowbit.{module}\n{name}\n.".encode()))
