"""The plug-ins for kohya and Lightning."""

import importlib
import json

import pytest
import torch
from helpers import assert_same, exact

import lowbit


def test_kohyas_names_are_the_8_bit_classes_and_escape_its_special_cases():
    kohya = importlib.import_module("lowbit.integrations.kohya")
    for name in kohya.__all__:
        assert not name.lower().endswith(("8bit", "schedulefree"))
        assert getattr(kohya, name) is getattr(lowbit.optim, f"{name}8bit")


@pytest.mark.parametrize("optimizer", ["lowbit.optim.AdamW8bit", "torch.optim.AdamW"])
@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_lightnings_command_line(optimizer, tmp_path):
    pytest.importorskip("jsonargparse")
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.cli import LightningCLI

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(128, 64)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def on_before_optimizer_step(self, optimizer):
            assert self.layer.weight.grad.format == "8bit"

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.eye(128)[:8], batch_size=4)

    def fit(epochs, *rest):
        recipe = {"class_path": "lowbit.integrations.lightning.LowbitRecipe", "init_args": {"recipe": "smallest"}}
        trainer = {"callbacks": [recipe], "max_epochs": epochs, "logger": False, "gradient_clip_val": 0.01}
        config = {
            "trainer": trainer | {"accelerator": "cpu", "default_root_dir": str(tmp_path / str(epochs))},
            "optimizer": {"class_path": optimizer, "init_args": {"lr": 0.01}},
            "lr_scheduler": {"class_path": "ExponentialLR", "init_args": {"gamma": 0.5}},
            "seed_everything": 0,
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        return LightningCLI(Module, None, None, args=["fit", "--config", str(tmp_path / "config.yaml"), *rest])

    first = fit(1).trainer.checkpoint_callback.best_model_path
    whole, resumed = fit(3), fit(3, "--ckpt_path", first)
    (own,) = resumed.trainer.optimizers
    assert (own.param_groups[0]["lr"], resumed.model.layer.weight.format) == (0.01 / 8, "int12")
    assert own.state[resumed.model.layer.weight]["exp_avg"].format == ("8bit" if "8bit" in optimizer else "4bit")
    assert_same(exact(resumed.model.layer.weight), exact(whole.model.layer.weight))
