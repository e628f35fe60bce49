"""Converts every optimizer of pytorch_optimizer and timm, and checks each against its unconverted self.

With FP32 state it has to take the same steps. With 8-bit state it has to end within 5% of the same loss, and to resume
as well as the class itself does. Install both packages, einops and opt_einsum first.
"""

import argparse
import functools
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import lowbit
from benchmarks.common import print_table
from lowbit.tracing import working_set

Build = Callable[[nn.Module], torch.optim.Optimizer]
STEPS, RESUMED_STEPS, BATCH = 40, 4, 64


def pytorch_optimizers() -> dict[str, Build]:
    import pytorch_optimizer

    def build(cls: Any, model: nn.Module) -> torch.optim.Optimizer:
        names = cls.__init__.__code__.co_varnames[: cls.__init__.__code__.co_argcount]
        options = {"num_iterations": 2 * STEPS} if "num_iterations" in names else {}
        if "Muon" in cls.__name__ or cls.__name__ == "AdaGO":
            groups = [[x for x in model.parameters() if (x.dim() > 1) == is_matrix] for is_matrix in (True, False)]
            return cls([{"params": own, "use_muon": own is groups[0]} for own in groups])
        if cls.__name__ == "SpectralSphere":
            return cls([x for x in model.parameters() if x.dim() == 2])
        return cls(model if names[1] == "model" else model.parameters(), **options)

    classes = {
        cls.__name__: cls for cls in pytorch_optimizer.get_supported_optimizers.__globals__["OPTIMIZERS"].values()
    }
    return {name: functools.partial(build, cls) for name, cls in sorted(classes.items())}


def timm_optimizers() -> dict[str, Build]:
    import timm.optim

    infos = map(timm.optim.get_optimizer_info, timm.optim.list_optimizers())
    names = {
        info.opt_class: info.name
        for info in reversed(list(infos))
        if "timm" in getattr(info.opt_class, "__module__", "")
    }
    return {
        name: functools.partial(timm.optim.create_optimizer_v2, opt=name, lr=1e-3) for name in sorted(names.values())
    }


class Run:
    """A small classifier learns a random teacher's labels."""

    def __init__(self, build: Build, format: str | None = None) -> None:
        torch.manual_seed(0)
        self.teacher = torch.randn(64, 8)
        self.model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 8))
        self.optimizer = build(self.model)
        if format:
            lowbit.quantize_optimizer_(self.optimizer, format)
        getattr(self.optimizer, "train", lambda: None)()

    def loss(self, seed: int, rows: int = BATCH) -> torch.Tensor:
        inputs = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))
        return nn.functional.cross_entropy(self.model(inputs), (inputs @ self.teacher).argmax(1))

    def train(self, start: int, stop: int) -> "Run":
        for step in range(start, stop):
            torch.manual_seed(step)  # some classes draw random numbers
            self.model.zero_grad()
            loss = self.loss(step)
            loss.backward(create_graph=type(self.optimizer).__name__.lower() in ("adahessian", "sophiah"))
            self.optimizer.step(lambda loss=loss: loss.detach()) if self.needs_loss else self.optimizer.step()
        return self

    @property
    def needs_loss(self) -> bool:
        return type(self.optimizer).__name__ in ("AliG", "MoMo", "MoMoAdam")

    @property
    def weights(self) -> torch.Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def resumes(self, fresh: "Run") -> bool:
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)  # some classes save objects
        fresh.model.load_state_dict(weights)
        fresh.optimizer.load_state_dict(state)
        return torch.equal(*(each.train(STEPS, STEPS + RESUMED_STEPS).weights for each in (self, fresh)))


def verdict(build: Build) -> tuple[str, str]:
    try:
        stock = Run(build).train(0, STEPS)
        expected, loss = stock.weights, stock.loss(-1, 2048).item()
        assert expected.isfinite().all()
    except Exception as error:
        return "Does not run in a plain loop, even unconverted", repr(error)
    try:
        exact, low = Run(build, "fp32"), Run(build, "8bit")
    except (TypeError, ValueError) as error:
        return "Refused", str(error)
    try:
        moved = (expected - Run(build).weights).norm()
        if (gap := (exact.train(0, STEPS).weights - expected).norm()) > 1e-4 * moved:
            return "WRONG with FP32 state", f"{gap / moved:.1e}"
        if not abs(gap := low.train(0, STEPS).loss(-1, 2048).item() / loss - 1) <= 0.05:
            return "Loss more than 5% from FP32's", f"{gap:+.1%}"
        (method,) = lowbit.memory_report(low.model, low.optimizer).methods
    except Exception as error:
        return "FAILS in a step", repr(error)
    outcomes = []
    for run, format in ((low, "8bit"), (stock, None)):
        try:
            outcomes.append(run.resumes(Run(build, format)))
        except Exception as error:
            outcomes.append(error)
    if outcomes[0] is not True:
        return "DOES NOT RESUME" if outcomes[
            1
        ] is True else "Trains, and does not resume exactly even unconverted", repr(outcomes)
    return "Trains and resumes, " + ("fused" if "kernels" in method else "on FP32 copies"), method


def rows(builders: dict[str, Build], is_verbose: bool) -> Iterator[list[object]]:
    found = defaultdict(list)
    for name, build in builders.items():
        outcome, detail = verdict(build)
        found[outcome].append(name)
        if is_verbose:
            print(f"{name}: {outcome}: {detail[:200]}", flush=True)
    yield from ([outcome, len(names), ", ".join(names)] for outcome, names in sorted(found.items(), reverse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--verbose", action="store_true", help="print each class's details")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    working_set.MOST_ELEMENTS = 1  # as in a large model, whose parameters cannot all have copies at once
    for package, builders in (("pytorch_optimizer", pytorch_optimizers()), ("timm", timm_optimizers())):
        chosen = {name: build for name, build in builders.items() if name in (arguments.only or builders)}
        print_table(package, ["Outcome", "Classes", "Names"], rows(chosen, arguments.verbose))
