"""Train for some steps and then validate, again and again.

python examples/train_and_validate.py
"""

import numpy as np

import feedline as fl

x = np.random.default_rng(0).normal(size=(1000, 3))
train, val = fl.arrays((x, x @ [1.0, -2.0, 0.5])).split(0.9, 0.1)

if __name__ == "__main__":
    weights = np.zeros(3)
    with (
        fl.load(train.shuffle(seed=0).batch(32), workers=1) as training,
        fl.load(val.batch(64), workers=1, tail="uneven") as validation,
    ):
        for _ in range(4):
            for inputs, targets in training.steps(20):  # Goes on where it stopped, across epochs.
                weights -= 0.1 * inputs.T @ (inputs @ weights - targets) / len(inputs)
            errors = np.concatenate([inputs @ weights - targets for inputs, targets in validation])
            print(f"step {training.step}, epoch {training.epoch}: error {abs(errors).mean():.4f} on {len(errors)} rows")
