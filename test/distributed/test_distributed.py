"""Runs `scenarios.py` on two, three and four real processes over gloo, starting each group once."""

import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

if torch.__version__ < "2.6":
    pytest.skip("FSDP2 is public from PyTorch 2.6", allow_module_level=True)

from distributed.scenarios import SCENARIOS, SKIPPED

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    root, results = tmp_path_factory.mktemp("ranks"), {}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "test")])}
    environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for world in (2, 3, 4):
        command = [sys.executable, "-m", "distributed.scenarios", str(root)]
        ranks = [subprocess.Popen([*command, str(rank), str(world)], env=environment) for rank in range(world)]
        try:
            for rank, process in enumerate(ranks):
                process.wait(timeout=2400)
                lines = (root / f"results-{world}-{rank}").read_text().splitlines()
                results[world, rank] = dict(map(json.loads, lines))
        finally:
            for process in ranks:
                process.kill()
    return results


@pytest.mark.parametrize(("name", "world"), [(name, world) for name in SCENARIOS for world in SCENARIOS[name][-1]])
def test_scenario(name, world, failures):
    for rank in range(world):
        failure = failures[world, rank].get(name, "an earlier scenario stopped this rank")
        if failure == SKIPPED:
            pytest.skip(SKIPPED)
        assert failure is None, f"rank {rank}: {failure}"
