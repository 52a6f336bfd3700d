"""Hugging Face's Trainer, Accelerate, tokenizers and datasets."""

import json
from pathlib import Path

import numpy as np
import pytest
from launch import torchrun

import feedline as fl

pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

from tiny_bert import EPOCHS, EVAL_ROWS, ROWS, Bert, collator, dataset, trainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def in_epochs(ids):
    return [sorted(ids[start : start + ROWS]) for start in range(0, len(ids), ROWS)]


@pytest.mark.parametrize("on_disk", [False, True], ids=["in memory", "on disk"])
def test_a_dataset_is_a_source_and_its_collator_gives_what_it_gives_a_dataloader(on_disk, tmp_path):
    from torch.utils.data import DataLoader

    data = dataset(ROWS)
    if on_disk:
        data.save_to_disk(tmp_path / "data")
        data = datasets.load_from_disk(tmp_path / "data")
    with fl.load(fl.indexed(data), batch_size=4, collate_fn=collator(), workers=int(on_disk)) as loader:
        for ours, theirs in zip(loader, DataLoader(data, 4, collate_fn=collator()), strict=True):
            assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
            assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_an_iterable_dataset_is_a_sharded_source():
    rows = fl.sharded(dataset(ROWS).to_iterable_dataset(num_shards=3), 3)
    assert sorted(row["ids"] for row in rows) == list(range(ROWS))


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_trainer_trains_evaluates_and_resumes_exactly(accumulation, tmp_path):
    def new():
        train = fl.indexed(list(dataset(ROWS))).shuffle(seed=0)  # Its workers needn't import anything.
        return trainer(tmp_path, train, gradient_accumulation_steps=accumulation, save_steps=1, eval_strategy="epoch")

    unbroken = new()
    unbroken.train()
    seen = unbroken.model.trained
    assert in_epochs(seen) == [list(range(ROWS))] * EPOCHS and seen[:ROWS] != seen[ROWS:]
    assert unbroken.model.evaluated == list(range(EVAL_ROWS)) * EPOCHS
    in_an_epoch = unbroken.state.max_steps // EPOCHS
    for step, rows in ((1, 4 * accumulation), (in_an_epoch, ROWS), (in_an_epoch + 1, ROWS + 4 * accumulation)):
        resumed = new()
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert resumed.model.trained == seen[rows:]
        assert resumed.model.classifier.weight.allclose(unbroken.model.classifier.weight)


def test_a_loader_without_a_length_resumes_in_a_later_epoch(tmp_path):
    def new():
        rows = fl.indexed(dataset(ROWS)).shuffle(seed=0).filter(bool)
        return trainer(
            tmp_path, fl.load(rows, batch_size=4, collate_fn=collator(), workers=0), max_steps=12, save_steps=8
        )

    unbroken, resumed = new(), new()
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-8"))
    assert in_epochs(unbroken.model.trained) == [list(range(ROWS))] * 2
    assert resumed.model.trained == unbroken.model.trained[ROWS + 8 :]
    (tmp_path / "checkpoint-8" / "feedline_state.json").unlink()
    with pytest.raises(fl.UsageError, match="ignore_data_skip"):
        new().train(str(tmp_path / "checkpoint-8"))


def test_evaluation_agrees_with_the_trainers_own(tmp_path):
    ours = trainer(tmp_path, None)
    expected, result = ours.predict(dataset(EVAL_ROWS)), ours.predict(fl.indexed(list(dataset(EVAL_ROWS))))
    np.testing.assert_array_equal(result.predictions, expected.predictions)
    assert result.metrics["test_loss"] == expected.metrics["test_loss"]


def test_two_ranks_shard_once_under_the_trainer_and_under_accelerate(processes):
    assert torchrun(processes, 2, Path(__file__).with_name("tiny_bert.py")).process.wait(170) == 0
    first, second = (json.loads((processes.folder / f"rank-{rank}").read_text()) for rank in (0, 1))
    for name in ("trainer", "accelerate"):
        both = zip(*(np.array_split(rank[name], EPOCHS) for rank in (first, second)))
        assert [sorted(np.concatenate(epoch).tolist()) for epoch in both] == [list(range(ROWS))] * EPOCHS
    for rank in (first, second):
        assert rank["predicted"] == [row % 2 for row in range(EVAL_ROWS)]
        assert rank["gathered"] == list(range(EVAL_ROWS))
        assert rank["accelerate resumed"] == rank["accelerate"][8:]


def test_it_combines_with_another_trainer(tmp_path):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    from feedline.huggingface import Trainer

    class Mine(Trainer, Seq2SeqTrainer):
        pass

    args = Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, num_train_epochs=1, dataloader_num_workers=1)
    mine = Mine(Bert(), args, collator(), fl.indexed(list(dataset(ROWS))))
    mine.train()
    assert mine.model.trained == list(range(ROWS))
