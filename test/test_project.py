"""The layers, the public surface, the package and the docs."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest
from expecttest import assert_expected_inline
from helpers import ROOT, run_python

import lowbit

ORDER = ["compat notices", "ir", "formats", "kernels", "tensor", "nn optim", "checkpoint report", "integrations"]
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
                    if package == "lowbit" and layer != own and LAYERS.get(layer, 9) >= LAYERS[own]:
                        upward.append((path.name, layer))
    assert upward == []


def test_the_public_surface_is_documented_and_changes_only_on_purpose():
    names = [*lowbit.__all__, *lowbit.optim.__all__]
    assert [name for name in names if name not in (ROOT / "docs/api.md").read_text()] == []
    assert_expected_inline(
        "\n".join(names),
        """\
QuantizedState
QuantizedTensor
QuantizedWeight
dequantize_
dequantize_state_dict
full_precision_state_dict
load_checkpoint
load_safetensors
load_torchao_file
memory_report
optim
quantize
quantize_
quantize_optimizer_
save_checkpoint
save_safetensors
step_in_backward
Adam4bit
Adam8bit
AdamFp8
AdamW4bit
AdamW8bit
AdamWFp8
Lion4bit
Lion8bit
LionFp8
SGD4bit
SGD8bit
SGDFp8""",
    )


def test_importing_is_silent_and_loads_nothing_heavy():
    code = """
        import sys, torch
        before = set(sys.modules)
        import lowbit
        heavy = ("numba", "triton", "torchao", "bitsandbytes", "transformers", "torch._dynamo", "torch.distributed")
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
