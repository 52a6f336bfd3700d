"""DistributedDataParallel under torchrun, with gloo."""

from pathlib import Path

import pytest
from cluster import wait_until, wait_until_gone
from launch import torchrun

import feedline as fl

torch = pytest.importorskip("torch")

from ddp_trainer import GLOBAL_BATCH, PIPELINE, new_model, train  # noqa: E402

SCRIPT = Path(__file__).with_name("ddp_trainer.py")


def test_two_ranks_killed_mid_epoch_and_resumed_on_four_reach_the_unbroken_weights(processes):
    checkpoint = processes.folder / "checkpoint.pt"
    first = torchrun(processes, 2, SCRIPT, checkpoint, 9)
    wait_until(lambda: len(list(processes.folder.glob("stalled-*"))) == 2, "both ranks to reach step 9")
    everyone = first.descendants()
    assert sum("feedline.daemon" in " ".join(process.cmdline()) for process in everyone) == 1
    for rank in [process for process in everyone if process.ppid() == first.pid]:
        rank.kill()
    wait_until_gone(everyone)
    assert torch.load(checkpoint)["loader"]["step"] == 8  # Two steps into the second epoch.

    assert torchrun(processes, 4, SCRIPT, checkpoint).process.wait(150) == 0

    unbroken, optimizer = new_model()
    steps = sum(
        1 for _ in train(unbroken, optimizer, fl.load(PIPELINE, batch_size=GLOBAL_BATCH, workers=0, to="torch"))
    )
    resumed = torch.load(checkpoint)
    assert resumed["loader"]["step"] == steps == 18
    torch.testing.assert_close(resumed["model"], unbroken.state_dict())
