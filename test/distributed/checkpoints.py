"""Scenarios of saving and loading on several ranks."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.common import (
    Factored,
    advance,
    build,
    exact,
    line,
    push,
    scenario,
    served,
    through_lowbit,
)
from helpers import ROUNDING_ERROR, assert_same, relative_error
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import lowbit
from lowbit import cli, compat
from lowbit.checkpoint import folder


def through_dcp(save, **options):
    def route(path, saved, resumed):
        chosen = StateDictOptions(**options)
        save(dict(zip("mo", get_state_dict(*saved, options=chosen))), path)
        dist.barrier()
        template = dict(zip("mo", get_state_dict(*resumed, options=chosen)))
        dcp.load(template, checkpoint_id=path)
        set_state_dict(*resumed, model_state_dict=template["m"], optim_state_dict=template["o"], options=chosen)

    return route


def through_full(**options):
    def route(path, saved, resumed):
        model, optimizer = get_state_dict(
            *saved, options=StateDictOptions(full_state_dict=True, cpu_offload=bool(options))
        )
        chosen = StateDictOptions(full_state_dict=True, **options)
        set_model_state_dict(resumed[0], model, options=chosen)
        set_optimizer_state_dict(*resumed, optimizer, options=chosen)

    return route


def dcp_save(state, path):
    dcp.save(state, checkpoint_id=path)


ROUTES = {
    "lowbit": through_lowbit,
    "dcp": through_dcp(dcp_save),
    "flattened": through_dcp(dcp_save, flatten_optimizer_state_dict=True),
    "async": through_dcp(lambda state, path: dcp.async_save(state, checkpoint_id=path).result()),
    "async writer": through_dcp(
        lambda state, path: dcp.async_save(state, storage_writer=dcp.FileSystemWriter(path)).result()
    ),
    "full": through_full(),
    "broadcast": through_full(broadcast_from_rank0=True),
}


@scenario(ROUTES, ["bf16+32", "fp8+32", "fp8", "nf4", "int12"])
def resume(path, route, recipe):
    saved, resumed = advance(*build(recipe, line()), 3), build(recipe, line(), seed=1)
    ROUTES[route](path, saved, resumed)
    for step in range(3, 8):
        assert_same(exact(advance(*resumed, 1, step)), exact(advance(*saved, 1, step)))
    if path.exists() and recipe == "bf16+32":  # 4 bytes of weight and 2 of state, where FP32 state would make 12
        assert sum(file.stat().st_size for file in path.rglob("*")) < 7.5 * sum(
            p.numel() for p in saved[0].parameters()
        )


@scenario(["lowbit", "dcp"], ["fp8+32", "nf4", "int12"], ["rows", "short"], ["gather", "scatter"])
def reshard(path, route, recipe, rows, direction):
    meshes = (line(), None) if direction == "gather" else (None, line())
    saved, resumed = (build(recipe, mesh, seed, rows == "short") for seed, mesh in enumerate(meshes))
    ROUTES[route](path, push(*saved, 3), resumed)
    if rows == "rows":
        assert_same(exact(push(*resumed, 5, 3)), exact(push(*saved, 5, 3)))
        return
    if recipe == "fp8+32":  # no master is lost, though the weight's blocks are new
        assert_same(exact(resumed), exact(saved))
    new, old = (optimizer.state[model.second.weight]["exp_avg"] for model, optimizer in (resumed, saved))
    new, old = (state.full_tensor() if isinstance(state, DTensor) else state for state in (new, old))
    assert relative_error(new, old) < ROUNDING_ERROR["8bit"]
    assert (
        relative_error(exact(resumed)["second.weight"], exact(saved)["second.weight"])
        < ROUNDING_ERROR[recipe.split("+")[0]]
    )


@scenario(["lowbit", "dcp"])
def between_two_and_three_ranks(path, route):
    """The launcher runs two ranks and then three, in the same folder."""
    shared, run = path.parent.parent / route, build("fp8+32", line(), seed=dist.get_world_size())
    if dist.get_world_size() == 2:
        push(*run, 3)
        lowbit.save_checkpoint(shared, *run) if route == "lowbit" else dcp_save(
            dict(zip("mo", get_state_dict(*run))), shared
        )
        assert shared.exists()
        return
    lowbit.load_checkpoint(shared, *run) if route == "lowbit" else through_dcp(lambda *_: None)(shared, run, run)
    assert_same(exact(push(*run, 5, 3)), exact(push(*build("fp8+32", seed=2), 8)))


@scenario(["append", "verify", "read", "commit"])
def a_failure_on_one_rank_raises_on_all(path, failing):
    run = advance(*build("fp8+32", line()), 1)
    lowbit.save_checkpoint(path, *run, "old")
    is_chosen = dist.get_rank() == (0 if failing == "commit" else 1)
    broken = mock.Mock(side_effect=OSError("the disk is gone")) if is_chosen else getattr(folder, failing)
    with mock.patch.object(folder, failing, broken), pytest.raises((OSError, RuntimeError), match="the disk is gone"):
        (lowbit.load_checkpoint if failing in ("verify", "read") else lowbit.save_checkpoint)(path, *run)
    assert lowbit.load_checkpoint(path, *run) == "old"


@scenario(["unpicklable", "interrupt", "other shapes", "other folder"], worlds=[2])
def no_failure_leaves_a_rank_waiting(path, kind):
    run = advance(*build("fp32", line(), optimizer=lambda params: Factored([p for p in params if p.dim() == 2][:2])), 1)
    lowbit.save_checkpoint(path, *run, "old")
    model, optimizer, target = *run, path

    def fail(*_):
        raise KeyboardInterrupt if kind == "interrupt" else ValueError(lambda: 0)

    with contextlib.ExitStack() as undo:
        if kind == "other shapes":
            shard = torch.ones(2, 3 + dist.get_rank())
            model, optimizer = nn.ParameterList([DTensor.from_local(shard, line(), [Shard(0)])]), None
        elif dist.get_rank() == 1 and kind == "other folder":
            target = path.with_name("elsewhere")
        elif dist.get_rank() == 1:  # before the collective that gathers Factored's state
            undo.enter_context(model.register_state_dict_pre_hook(fail))
        with pytest.raises((RuntimeError, KeyboardInterrupt)):
            lowbit.save_checkpoint(target, model, optimizer, "new")
    assert lowbit.load_checkpoint(path, *run) == "old"


@scenario(["dcp", "full", "ddp"], worlds=[2])
def plain_values_become_the_exact_ones_and_the_nearest_are_served(path, route):
    plain, (model, _) = build("fp32")[0], build("fp8+32", None if route == "ddp" else line(), seed=dist.get_rank())
    if route == "dcp":
        dcp_save(plain.state_dict(), path)
        dcp.load(model.state_dict(), checkpoint_id=path)
    elif route == "full":
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if dist.get_rank() else plain.state_dict(), options=options)
    else:
        DistributedDataParallel(model)
    weight = model.second.weight
    assert_same(compat.gathered(weight) + 0, plain.second.weight + 0)
    assert_same(served(weight), lowbit.quantize(plain.second.weight, "fp8").dequantize())


@scenario(["bf16+32", "fp8+32", "int12", "nf4"], ["gather", "scatter"], worlds=[3])
def a_full_state_dict_loses_nothing_on_another_number_of_ranks(path, recipe, direction):
    """Masters survive even where new edges cut through blocks."""
    meshes = (line(), None) if direction == "gather" else (None, line())
    saved, resumed = (build(recipe, mesh, seed, short_rows="+" in recipe) for seed, mesh in enumerate(meshes))
    through_full()(path, push(*saved, 3), resumed)
    assert_same(exact(resumed), exact(saved))


@scenario(["lowbit", "dcp", "accelerate"], ["bf16", "nf4", "int12"], worlds=[3])
def the_merge_command_gives_what_the_layers_see(path, route, recipe):
    load_file = pytest.importorskip("safetensors.torch").load_file
    run = push(*build(recipe, line(), short_rows=recipe == "nf4"), 3)
    model, optimizer = get_state_dict(*run)
    if route == "lowbit":
        lowbit.save_checkpoint(path, *run)
    else:
        dcp_save({"model": model} if route == "accelerate" else {"net": model, "optimizer": optimizer}, path)
    expected = {name: served(param) for name, param in run[0].named_parameters()}
    if dist.get_rank() == 0:
        command = [
            "merge",
            str(path),
            str(path / "merged"),
            "--dtype",
            "bfloat16",
            *["--key", "net"] * (route == "dcp"),
        ]
        assert cli.main(command) == 0
        merged = load_file(path / "merged/model.safetensors")
        assert_same(merged, expected)
        for refused in (command, ["merge", str(path if route == "dcp" else path.parent), str(path / "other")]):
            with pytest.raises(SystemExit, match="2"):
                cli.main(refused)
