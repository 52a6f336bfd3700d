"""A DDP trainer for torchrun. It saves after each step, resumes if it can, and may stall to be killed.

ddp_trainer.py CHECKPOINT [STEP_TO_STALL_AT]
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import feedline as fl

ROWS, GLOBAL_BATCH, EPOCHS = 96, 16, 3


def noisy(row):
    """Augmented at random, so that the weights agree only if the random numbers do."""
    assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} & set(os.environ)
    features = np.float32([row / ROWS, row % 7]) + np.random.randn(2).astype(np.float32) / 10
    return features, np.float32([row % 3])


PIPELINE = fl.indexed(range(ROWS)).shuffle(seed=0).map(noisy)


def new_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def train(model, optimizer, loader):
    """Yields after each step."""
    for epoch in range(loader.epoch, EPOCHS):
        loader.sampler.set_epoch(epoch)
        for features, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(features), targets).backward()
            optimizer.step()
            yield


def main(checkpoint, stall_at=None):
    loader = fl.load(PIPELINE, batch_size=GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]), workers=1, to="torch")
    dist.init_process_group("gloo")
    model, optimizer = new_model()
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(checkpoint):
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    for _ in train(torch.nn.parallel.DistributedDataParallel(model), optimizer, loader):
        if str(loader.step) == stall_at:  # This step is made, and never saved.
            Path(f"stalled-{dist.get_rank()}").touch()
            time.sleep(600)
        if dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
