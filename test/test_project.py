"""The layers, the public surface, the package and the docs."""

import ast
import doctest
import inspect
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import ROOT, run_python

import lowbit
from lowbit.formats import catalog, elements

ORDER = [
    "compat interrupts notices released_paths",
    "ir gradient_hooks",
    "formats",
    "kernels",
    "tensor",
    "tracing released_shapes",
    "nn optim",
]
ORDER += ["checkpoint insight", "pretrained", "conversion", "recipes", "planning", "integrations", "cli"]
LAYERS = {name: level for level, names in enumerate(ORDER) for name in names.split()}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_imports_point_down_the_layers():
    upward = []
    for path in (ROOT / "lowbit").rglob("*.py"):
        own = path.relative_to(ROOT / "lowbit").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if not own.startswith("__") else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, layer, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    if (
                        package == "lowbit"
                        and layer != own
                        and LAYERS.get(layer, LAYERS["integrations"]) >= LAYERS[own]
                    ):
                        upward.append((path.name, layer))
    assert upward == []


def test_the_folders_of_optim_and_kernels_import_in_one_direction():
    orders = {"optim": ["peers", "state", "step", "converted", "hooks"], "kernels": ["cpu", "triton", "library"]}
    for package, order in orders.items():
        for path in (ROOT / "lowbit" / package).rglob("*.py"):
            own = path.relative_to(ROOT / "lowbit" / package).parts[0]
            later = order[order.index(own) + 1 :] if own in order else ["library"] * (package == "kernels")
            assert [name for name in later if f"lowbit.{package}.{name}" in path.read_text()] == [], path


def sources_outside(package):
    paths = (ROOT / "lowbit").rglob("*.py")
    return {path: ast.parse(path.read_text()) for path in paths if package not in path.relative_to(ROOT).parts}


def private_attributes(tree):
    """Those that are used on anything but `self`, with those that are named to `getattr` and the like."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
            yield getattr(node.args[1], "value", "")
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]


def defined_in(trees):
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return names | {node.attr for node in stored if getattr(node.value, "id", None) == "self"}


def test_only_compat_uses_private_api_and_only_tensor_looks_inside_a_tensor():
    everything, outside_tensor = sources_outside("compat"), sources_outside("tensor")
    allowed = {"_replace", "_fields", "_make"}  # a NamedTuple's
    allowed |= {"_keep_in_fp32_modules", "_hf_peft_config_loaded", "_weight_conversions"}  # transformers'
    allowed |= {"_keep_in_fp32_modules_strict", "_init_weights", "_keys_to_ignore_on_save", "_attn_implementation"}
    allowed |= {"_no_split_modules", "_is_hf_initialized", "_move_model_to_device", "_commit_hash"}
    allowed |= {"_precompute_model_hash", "_precompute_ref_logps", "_iter_model_params"}  # TRL's
    allowed |= {"_fix_state_dict_keys_on_load"}  # diffusers'
    allowed |= {"_models", "_load_model_state_pre_hook"}  # accelerate's
    allowed |= {"_exit"}  # of os
    allowed |= {"_cache"}  # Numba's, in kernels/cpu/cache.py
    allowed |= {
        "_fused_",
        "_foreach_mul_",
        "_to_copy",
        "_pin_memory",
        "_grouped_mm",
        "_foreach_",
    }  # names of aten operators
    found, anywhere = [], defined_in(everything.values())
    above = defined_in(tree for path, tree in everything.items() if path in outside_tensor)
    for path, tree in everything.items():
        own = above if path in outside_tensor else anywhere
        names = {name for name in private_attributes(tree) if re.fullmatch(r"_(?!_).*", str(name))}
        found += [(path.name, name) for name in names - own - allowed]
    assert found == []


def test_only_the_upper_layers_and_compat_name_hugging_faces_libraries():
    libraries = ("transformers", "peft", "accelerate", "diffusers", "trl", "huggingface_hub")
    for path, tree in sources_outside("compat").items():
        if LAYERS.get(path.relative_to(ROOT / "lowbit").parts[0], 0) >= LAYERS["pretrained"]:
            continue
        words = [getattr(node, key, None) for node in ast.walk(tree) for key in ("value", "module", "name")]
        assert not [word for word in words if isinstance(word, str) and word.split(".")[0] in libraries], path


PUBLIC = {
    name: getattr(module, name)
    for module in (lowbit, lowbit.filters, lowbit.optim)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_spell_out_their_arguments_and_their_examples_run(name, tmp_path, monkeypatch):
    public, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    if not (inspect.isclass(public) and issubclass(public, torch.Tensor)):
        parameters = inspect.signature(public).parameters.values()
        # These go to a class of the caller's choice.
        passed_on = {"CPUOffloadOptimizer": ["kwargs"], "load_pretrained": ["from_pretrained_arguments"]}.get(name, [])
        assert [each.name for each in parameters if each.kind is each.VAR_KEYWORD] == passed_on
        assert [each.name for each in parameters if not re.search(rf"^ +(\w+, )*{each.name}[:,]", text, re.M)] == []
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 8))
    example = doctest.DocTestParser().get_doctest(text, {"torch": torch, "lowbit": lowbit, "model": model}, name, "", 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > results.failed == 0


def test_the_public_surface_is_documented_and_changes_only_on_purpose():
    names = [*lowbit.__all__, *lowbit.optim.__all__]
    assert [name for name in names if name not in (ROOT / "docs/api.md").read_text()] == []
    assert_expected_inline(
        "\n".join(names),
        """\
QuantizedGradient
QuantizedState
QuantizedTensor
QuantizedWeight
apply_recipe
dequantize_
dequantize_state_dict
diagnose
export_pretrained
filters
full_precision_state_dict
linear_cross_entropy
load_checkpoint
load_pretrained
load_safetensors
load_torchao_file
memory_report
merge_adapter
optim
plan
quantize
quantize_
quantize_gradients_
quantize_optimizer_
save_checkpoint
save_safetensors
step_in_backward
AdEMAMix8bit
Adam4bit
Adam8bit
AdamFp8
AdamW4bit
AdamW8bit
AdamWFp8
CPUOffloadOptimizer
Lion4bit
Lion8bit
LionFp8
Muon4bit
Muon8bit
MuonFp8
PagedAdEMAMix8bit
PagedAdam8bit
PagedAdamW8bit
PagedLion8bit
SGD4bit
SGD8bit
SGDFp8
_AdamW""",
    )


def test_importing_is_silent_and_loads_nothing_heavy():
    code = """
        import sys, torch
        before = set(sys.modules)
        import lowbit
        heavy = ("numba", "triton", "torchao", "bitsandbytes", "transformers", "torch._dynamo", "torch.distributed")
        heavy += ("safetensors",)
        assert not [name for name in set(sys.modules) - before if name.startswith(heavy)]
    """
    assert run_python(code) == ""


def test_the_wheel_holds_the_whole_package(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "lowbit", source / "lowbit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["pip", "install", "-q", "--no-deps", "--no-compile", "--no-build-isolation", "--target", target, source]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "lowbit").rglob("*.*")}

    assert files(target) == files(source)
    assert (target / "lowbit/py.typed").exists()
    assert (target / f"lowbit-{lowbit.__version__}.dist-info").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text()
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not os.path.exists(page.parent / link)] == []
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    exec(
        "import torch, lowbit; model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 8))",
        namespace,
    )
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, namespace)


def test_the_documented_steps_add_a_format(tmp_path):
    text = (ROOT / "docs/architecture.md").read_text().partition("## Adding a format")[2]
    file, line = re.findall(r"```py\n(.*?)```", text, re.DOTALL)[:2]
    shutil.copytree(ROOT / "lowbit", tmp_path / "lowbit", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "lowbit/formats/apot4.py").write_text(file)
    table, other_scales = tmp_path / "lowbit/formats/catalog.py", '"apot4mx": ("apot4.APOT4", "e8m0", 32),\n'
    table.write_text(table.read_text().replace("_TABLE = {\n", "_TABLE = {\n" + line + other_scales))
    code = """
        import torch, lowbit
        from helpers import assert_same, drift, exact, through_file, train
        from lowbit.formats.apot4 import APOT4_LEVELS
        layer = lowbit.quantize_(torch.nn.Linear(256, 64, bias=False), "apot4")
        optimizer = train(lowbit.optim.AdamW8bit(layer.parameters(), lr=0), 1)
        start, optimizer.param_groups[0]["lr"] = exact(layer.weight), 1e-3
        twin = train(lowbit.optim.AdamW8bit([torch.nn.Parameter(start.clone())], lr=0), 1)
        twin.param_groups[0]["lr"] = 1e-3
        train(optimizer, 5, 1), train(twin, 5, 1)
        assert drift([exact(layer.weight)], twin.param_groups[0]["params"], [start]) < 0.05
        levels = layer(torch.eye(256)).t().reshape(64, 4, 64) / layer.weight.scales
        assert (levels.abs()[..., None] - torch.tensor(APOT4_LEVELS)).abs().amin(-1).max() < 1e-6
        assert_same(through_file(layer.weight), layer.weight)
        print(layer.weight.format, layer.weight.stored_bytes, lowbit.quantize(start, "apot4mx").format)
    """
    assert run_python(code, cwd=tmp_path) == f"apot4 {64 * 256 * 25 // 16} apot4mx\n"


@pytest.mark.parametrize("levels", [range(1, 9), range(-1, 7), range(16), range(7), [0, 1, 1, 2, 3, 4, 5, 6]])
def test_a_table_that_would_train_wrong_is_refused(levels):
    with pytest.raises(ValueError, match="needs 16 ascending levels"):
        elements.Table("new", levels, version=4)


def test_a_format_whose_files_would_not_load_is_refused(monkeypatch):
    monkeypatch.setattr(elements.NF4, "version", catalog.FORMAT_VERSION + 1)
    with pytest.raises(ValueError, match="Raise FORMAT_VERSION"):
        catalog._element_at("elements.NF4")


@pytest.mark.parametrize(
    ("library", "version", "use", "wanted"),
    [
        ("transformers", "4.46.0", lambda: lowbit.apply_recipe(None, "smallest"), ">=5.6,<6"),
        ("transformers", "5.0.0", lambda: lowbit.load_pretrained("name"), ">=5.16,<6"),
        ("transformers", "6.0.0.dev0", lambda: lowbit.plan("name"), ">=5.16,<6"),
        ("peft", "0.10.0", lambda: lowbit.merge_adapter(mock.Mock(), []), ">=0.18,<1"),
    ],
)
def test_a_release_outside_the_range_is_refused_by_name(library, version, use, wanted, monkeypatch):
    pytest.importorskip("packaging")
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    lowbit.compat.require_library.cache_clear()
    with pytest.raises(ImportError, match=f"needs {library}{wanted}, not {version}"):
        use()
