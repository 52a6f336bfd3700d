"""What the two CartPole examples share: actors that need only NumPy, the score, and a run's set-up."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager

import gymnasium
import numpy as np

SOLVED = 475


def environment():
    return gymnasium.make("CartPole-v1")


def network(outputs, width, activation):
    from torch import nn

    layers = nn.Linear(4, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    return nn.Sequential(*layers)


def weights_of(model):
    return [parameter.detach().numpy() for parameter in model.parameters()]


def forward(weights, x, activation):
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2]):
        x = activation(x @ matrix.T + bias)
    return x @ weights[-2].T + weights[-1]


def score(choose):
    """The mean return of 100 episodes, or of fewer as soon as their mean is below 475."""
    env, returns = environment(), []
    while len(returns) < 100 and sum(500 - each for each in returns) <= len(returns) * (500 - SOLVED):
        (obs, _), total, over = env.reset(), 0.0, False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(choose(obs))
            total, over = total + reward, terminated or truncated
        returns.append(total)
    return float(np.mean(returns)), len(returns)


@contextmanager
def actors(act, count, names):
    """Run `act(index)` in processes of their own. Afterwards, delete what the run kept in the broker."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    processes = [multiprocessing.get_context("spawn").Process(target=act, args=(index,)) for index in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.terminate()
            process.join()
        for name in names:
            subprocess.run([sys.executable, "-m", "feedline", "remove", name], stdout=subprocess.DEVNULL)
