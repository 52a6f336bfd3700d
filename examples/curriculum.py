"""Training steers what is generated: the sums get longer with each epoch.

python examples/curriculum.py
"""

import feedline as fl


def sums(shard):
    context = fl.context()
    for _ in range(100):
        terms = context.rng.integers(10, size=context.rng.integers(1, context.params["most_terms"] + 1))
        yield terms, terms.sum()


train = fl.sharded(sums, 8).batch(32, pad=0)

if __name__ == "__main__":
    with fl.load(train, workers=2) as loader:
        for most_terms in (2, 4, 8):
            loader.set_params(most_terms=most_terms)  # From the next epoch to begin, for this job alone.
            epoch = loader.epoch
            longest = max(terms.shape[1] for terms, _ in loader)
            print(f"epoch {epoch}: up to {longest} terms")
