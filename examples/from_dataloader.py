"""A torch Dataset with a sampler and a collate_fn, moved over in three lines.

python examples/from_dataloader.py
"""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, WeightedRandomSampler

import feedline as fl


class Sentences(Dataset):
    """One sentence in ten has the rare label."""

    def __len__(self):
        return 500

    def __getitem__(self, index):
        return torch.randint(1, 100, (3 + index % 7,)), int(index % 10 == 0)


def collate(samples):
    tokens, labels = zip(*samples)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


if __name__ == "__main__":
    dataset = Sentences()
    sampler = WeightedRandomSampler([9 if index % 10 == 0 else 1 for index in range(500)], 2000)

    # loader = DataLoader(dataset, batch_size=32, sampler=sampler, collate_fn=collate, num_workers=2)
    pipeline = fl.indexed(dataset, sampler=sampler).batch(32, collate_fn=collate)
    with fl.load(pipeline, workers=2) as loader:
        labels = torch.cat([labels for _, labels in loader])
    print(f"{len(labels)} rows, {labels.float().mean():.1f} of them with the rare label")
