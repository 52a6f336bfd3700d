"""DQN on CartPole, with prioritised replay and three actor processes. It needs gymnasium and torch.

feedline broker &
python examples/dqn_cartpole.py [SEED]
"""

import copy
import os
import sys
import time
from collections import deque
from functools import partial
from itertools import count

import numpy as np
from cartpole import SOLVED, actors, environment, forward, network, score, weights_of

import feedline as fl

ACTORS, GAMMA, LOOK_AHEAD, UPDATES, UPDATES_PER_VERSION = 3, 0.99, 5, 40_000, 50


def best_action(weights, obs):
    return int(forward(weights, obs, lambda x: np.maximum(x, 0)).argmax())


def act(run, seed, index):
    env, rng, recent = environment(), np.random.default_rng([seed, index]), deque()
    obs, _ = env.reset(seed=ACTORS * seed + index)
    version = 0
    with fl.Replay(f"{run}-steps") as replay, fl.Variable(f"{run}-policy") as policy:
        while True:
            version, weights = policy.get(at_least=version + 1)
            for _ in range(500 if version == 1 else 60):
                explores = version == 1 or rng.random() < 0.4 ** (1 + 1.5 * index)
                action = int(rng.integers(2)) if explores else best_action(weights, obs)
                recent.append((obs, action))
                obs, _, terminated, truncated, _ = env.step(action)
                while len(recent) == LOOK_AHEAD or (recent and (terminated or truncated)):
                    reward = np.float32((1 - GAMMA ** len(recent)) / (1 - GAMMA))  # Each step's is 1.
                    discount = np.float32(0 if terminated else GAMMA ** len(recent))
                    replay.push((*recent.popleft(), reward, discount, obs))
                if terminated or truncated:
                    obs, _ = env.reset()


def learn(replay, policy, seed):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = network(2, 128, torch.nn.ReLU)
    target, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 1e-3)
    for update in count():
        if update % UPDATES_PER_VERSION == 0:
            policy.set(weights_of(model))
            target.load_state_dict(model.state_dict())
        if update % 250 == 0:
            mean, episodes = score(partial(best_action, weights_of(model)))
            print(f"{update} updates, {len(replay)} rows: a mean return of {mean:.0f} in {episodes} episodes")
            if mean >= SOLVED or update >= UPDATES:
                return mean
        (obs, action, reward, discount, later), keys, weights = replay.sample(128, beta=0.4)
        with torch.no_grad():
            goal = reward + discount * target(later).gather(1, model(later).argmax(1, keepdim=True))[:, 0]
        value = model(obs).gather(1, action[:, None])[:, 0]
        loss = weights / weights.max() * torch.nn.functional.smooth_l1_loss(value, goal, reduction="none")
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
        replay.update(keys, (value - goal).detach().abs() + 0.01)


def main(seed=0):
    run, began = f"dqn-{os.getpid()}", time.monotonic()
    with (
        actors(partial(act, run, seed), ACTORS, [f"{run}-steps", f"{run}-policy"]),
        fl.Replay(f"{run}-steps", capacity=100_000, alpha=0.6, min_size=1000, to="torch") as replay,
        fl.Variable(f"{run}-policy") as policy,
    ):
        solved = learn(replay, policy, seed) >= SOLVED
    print(f"{'Solved' if solved else 'Not solved'} in {time.monotonic() - began:.0f} s")
    return not solved


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
