"""PPO on CartPole. Each epoch is what one version of the policy did. It needs gymnasium and torch.

feedline broker &
python examples/ppo_cartpole.py [SEED]
"""

import os
import sys
import time
from functools import partial

import numpy as np
from cartpole import SOLVED, actors, environment, forward, network, score, weights_of

import feedline as fl

ACTORS, STEPS, GAMMA, LAMBDA, VERSIONS = 2, 1024, 0.98, 0.9, 100


def act(run, seed, index):
    env, rng = environment(), np.random.default_rng([seed, index])
    obs, _ = env.reset(seed=ACTORS * seed + index)
    with fl.Writer(f"{run}-rollouts", writers=ACTORS, index=index) as writer, fl.Variable(f"{run}-policy") as policy:
        while True:
            _, (actor, critic) = policy.get(at_least=writer.epoch)
            steps = []
            for _ in range(STEPS):
                logits = forward(actor, obs, np.tanh)
                action = int((logits + rng.gumbel(size=2)).argmax())
                later, reward, terminated, truncated, _ = env.step(action)
                steps.append(
                    (obs, action, logits[action] - np.logaddexp(*logits), reward, later, terminated, truncated)
                )
                obs = env.reset()[0] if terminated or truncated else later
            seen, actions, log_chances, rewards, later, terminated, truncated = map(np.array, zip(*steps))
            values, later_values = (forward(critic, each, np.tanh)[:, 0] for each in (seen, later))
            advantages = (rewards + GAMMA * later_values * ~terminated - values).astype(np.float32)
            for step in reversed(range(STEPS - 1)):
                advantages[step] += GAMMA * LAMBDA * advantages[step + 1] * (not (terminated | truncated)[step])
            writer.push_batch((seen, actions, log_chances, advantages, advantages + values))
            writer.end_epoch()


def learn(loader, policy, seed):
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, critic = network(2, 64, torch.nn.Tanh), network(1, 64, torch.nn.Tanh)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
    for version in range(VERSIONS):
        policy.set((weights_of(actor), weights_of(critic)), version=version)
        rollout = [torch.cat(field) for field in zip(*loader)]  # Ends when every actor has ended this epoch.
        for rows in torch.cat([torch.randperm(len(rollout[0])) for _ in range(10)]).split(256):
            obs, action, log_chance, advantage, goal = (field[rows] for field in rollout)
            ratio = (actor(obs).log_softmax(1).gather(1, action[:, None])[:, 0] - log_chance).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            optimizer.zero_grad()
            ((critic(obs)[:, 0] - goal).square() - gain).mean().backward()
            optimizer.step()
        weights = weights_of(actor)
        mean, episodes = score(lambda obs, weights=weights: int(forward(weights, obs, np.tanh).argmax()))
        print(f"epoch {version}, {loader.samples} rows: a mean return of {mean:.0f} in {episodes} episodes")
        if mean >= SOLVED:
            break
    return mean


def main(seed=0):
    run, began = f"ppo-{os.getpid()}", time.monotonic()
    with (
        actors(partial(act, run, seed), ACTORS, [f"{run}-rollouts", f"{run}-policy"]),
        fl.subscribe(f"{run}-rollouts", batch_size=256, to="torch") as loader,
        fl.Variable(f"{run}-policy") as policy,
    ):
        solved = learn(loader, policy, seed) >= SOLVED
    print(f"{'Solved' if solved else 'Not solved'} in {time.monotonic() - began:.0f} s")
    return not solved


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
