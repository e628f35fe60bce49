"""The plug-ins for kohya and Lightning."""

import importlib
import json

import pytest
import torch
from helpers import assert_same, exact

import lowbit
from lowbit.optim.step.host_gradient import HostGradient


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


@pytest.mark.parametrize("recipe", ["safest", "balanced", "smallest", "offload", "qlora"])
@pytest.mark.filterwarnings("ignore:lowbit's offloading")
def test_each_recipe_in_lightning_follows_plain_training(recipe):
    lightning, peft = pytest.importorskip("lightning"), pytest.importorskip("peft")
    from lowbit.integrations.lightning import LowbitRecipe

    class Module(lightning.LightningModule):
        def configure_model(self):  # which comes after a callback's setup
            torch.manual_seed(0)
            self.net, self.losses = torch.nn.Sequential(torch.nn.Linear(128, 64)), []
            if recipe == "qlora":
                self.net = peft.get_peft_model(self.net, peft.LoraConfig(target_modules=["0"], lora_alpha=64))

        def training_step(self, batch):
            self.losses.append((loss := self.net(batch).square().mean()).item())
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.gradient = type(next(self.parameters()).grad)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def fit(*callbacks):
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        options |= {"max_epochs": 8, "accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
        module, generator = Module(), torch.Generator().manual_seed(0)
        batches = torch.utils.data.DataLoader(torch.randn(16, 128, generator=generator), batch_size=8)
        lightning.Trainer(callbacks=list(callbacks), **options).fit(module, batches)
        return module

    plain, own = fit(), fit(LowbitRecipe(recipe))
    assert (own.gradient is HostGradient) == (recipe == "offload")
    assert isinstance(next(own.parameters()), lowbit.QuantizedWeight) == (recipe not in ("safest", "balanced"))
    assert own.losses[0] - own.losses[-2] == pytest.approx(plain.losses[0] - plain.losses[-2], rel=0.1)
