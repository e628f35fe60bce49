"""Whole training loops."""

import pytest
import torch
from helpers import ADAMW, FORMATS, assert_same, make_params, params_of, relative_error, run_python, train
from torch import nn

from lowbit.optim import AdamW8bit


@pytest.mark.parametrize(("format", "bound"), [("8bit", 0.05), ("fp8", 0.08), ("4bit", 0.35)])
def test_rare_rows_of_an_embedding_train_as_in_fp32(format, bound):
    def travel(optimizer_class):
        torch.manual_seed(0)
        embedding, targets = nn.Embedding(5000, 64), torch.randn(5000, 64)
        start, optimizer = embedding.weight.detach().clone(), optimizer_class(embedding.parameters(), weight_decay=0)
        for _ in range(150):
            tokens = torch.multinomial(1 / torch.arange(1.0, 5001), 256, replacement=True)
            optimizer.zero_grad()
            (embedding(tokens) - targets[tokens]).square().mean().backward()
            optimizer.step()
        return (embedding.weight - start)[2500:]

    ours, stock = travel(ADAMW[format]), travel(torch.optim.AdamW)
    assert_same(ours.any(1), stock.any(1))
    assert relative_error(ours, stock) < bound


@pytest.mark.parametrize("format", FORMATS)
def test_a_small_model_reaches_fp32s_loss(format):
    def final_loss(optimizer_class):
        torch.manual_seed(0)
        teacher, model = (nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)) for _ in range(2))
        optimizer, held_out = optimizer_class(model.parameters()), torch.randn(2000, 64)
        for inputs in torch.randn(300, 32, 64):
            optimizer.zero_grad()
            (model(inputs) - teacher(inputs).detach() - 0.1 * torch.randn(32, 64)).square().mean().backward()
            optimizer.step()
        return (model(held_out) - teacher(held_out)).square().mean().item() + 0.1**2

    assert final_loss(ADAMW[format]) == pytest.approx(final_loss(torch.optim.AdamW), rel=0.02)


def test_a_new_process_resumes_exactly(tmp_path):
    optimizer = train(AdamW8bit(make_params(dtype=torch.bfloat16), lr=0.01, seed=5), 5)
    torch.save([params_of(optimizer), optimizer.state_dict()], tmp_path / "run.pt")
    torch.save(params_of(train(optimizer, 5, start=5)), tmp_path / "expected.pt")
    code = """
        from helpers import *
        (params, state), expected = (torch.load(path, weights_only=True) for path in sys.argv[1:])
        optimizer = AdamW8bit(params)
        optimizer.load_state_dict(state)
        assert_same(params_of(train(optimizer, 5, start=5)), expected)
    """
    run_python(code, tmp_path / "run.pt", tmp_path / "expected.pt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compiled_training_step_is_the_same_step(dtype):
    graphs = []

    def run(compile):
        (param,) = make_params([(64, 128)], dtype)
        optimizer = AdamW8bit([param])

        def step(target):
            param.grad = param.detach() - target
            optimizer.step()
            return param.detach() * 2  # in a graph of its own, which must see the new weights

        return list(map(compile(step), torch.arange(4.0, dtype=dtype)))

    torch.compiler.reset()
    assert_same(run(torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)), run(lambda step: step))
    assert len(graphs) == 2  # before and after the optimizer, and neither is compiled again
