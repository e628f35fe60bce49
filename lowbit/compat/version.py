"""Which release of PyTorch this is."""

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def require_version(version: tuple[int, int], feature: str) -> None:
    if version > TORCH_VERSION:
        raise RuntimeError(
            f"{feature} needs PyTorch {version[0]}.{version[1]}, and this is {torch.__version__}. Upgrade it."
        )
