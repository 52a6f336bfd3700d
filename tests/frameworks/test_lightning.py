"""Lightning: fit, validation and resuming, with and without a length."""

import json

import numpy as np
import pytest

import feedline as fl

L = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")

ROWS, BATCH, STEPS, EPOCHS = 22, 4, 6, 3
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore")


def pipeline(sized, rows=ROWS):
    source = fl.indexed(range(rows)) if sized else fl.sharded(lambda shard: range(shard, rows, 2), 2)
    shuffled = source.shuffle(seed=0, buffer=8)
    return shuffled.map(lambda row: (np.float32([row / rows]), 100 * fl.context().epoch + row)).batch(BATCH)


def expected(sized):
    loader = fl.load(pipeline(sized), workers=0)
    return [(epoch, ids.tolist()) for epoch in range(EPOCHS) for _, ids in loader]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch):
        self.trained.append((self.current_epoch, batch[1].tolist()))
        return (self.layer(batch[0]) - 3 * batch[0]).square().mean()

    def on_validation_epoch_start(self):
        self.validated.append([])

    def validation_step(self, batch):
        self.validated[-1] += (batch[1] % 100).tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(sized, folder, *, workers=0, resume=None, callbacks=(), **options):
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        default_root_dir=folder,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **QUIET,
        **options,
    )
    model = Model()
    with (
        fl.load(pipeline(sized), workers=workers, to="torch") as train,
        fl.load(pipeline(sized, 13), workers=0, to="torch") as val,
    ):
        trainer.fit(model, train, val, ckpt_path=resume)
    assert train.samples == EPOCHS * ROWS
    return model


with_and_without_len = pytest.mark.parametrize("sized", [True, False], ids=["len", "no len"])


@with_and_without_len
@pytest.mark.parametrize("options", [{}, {"num_sanity_val_steps": 1, "val_check_interval": 2}])
def test_fit_and_validation_see_exact_epochs(sized, options, tmp_path):
    model = fit(sized, tmp_path, workers=1, **options)
    assert model.trained == expected(sized)
    sanity, *validations = model.validated
    assert len(sanity) == BATCH * options.get("num_sanity_val_steps", 2)
    assert list(map(sorted, validations)) == [list(range(13))] * (9 if options else 3)


@with_and_without_len
@pytest.mark.parametrize(
    "when",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}],
    ids=["after each step", "at each epoch's end", "after each validation"],
)
def test_every_checkpoint_resumes_to_the_same_rows_and_weights(sized, when, tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken = fit(sized, tmp_path, callbacks=[saver])
    for step in range(1, 2 * STEPS + 1) if "every_n_train_steps" in when else (STEPS, 2 * STEPS):
        resumed = fit(sized, tmp_path, resume=tmp_path / f"step={step}.ckpt", num_sanity_val_steps=0)
        assert resumed.trained == expected(sized)[step:], f"from step {step}"
        assert torch.equal(resumed.layer.weight, unbroken.layer.weight)
        assert all(sorted(rows) == list(range(13)) for rows in resumed.validated)


def test_its_own_launcher_shares_rows_and_workers_even_after_an_early_len_and_peek(processes):
    script = processes.python(
        """
        import json, lightning as L, numpy as np, psutil, torch, feedline as fl

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.seen = torch.nn.Linear(1, 1), [[], []]

            def training_step(self, batch):
                self.seen[self.current_epoch] += batch.tolist()
                return self.layer(batch[:, None].float()).mean()

            def on_train_end(self):
                self.trainer.strategy.barrier()
                clusters = sum("feedline.daemon" in " ".join(p.cmdline()) for p in psutil.Process().children())
                with open(f"rank-{self.global_rank}", "w") as file:
                    json.dump([self.seen, clusters], file)
                self.trainer.strategy.barrier()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        loader = fl.load(fl.arrays(np.arange(21)).shuffle(seed=0).batch(4), workers=1, to="torch")
        len(loader), next(iter(loader))
        options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        L.Trainer(max_epochs=2, devices=2, strategy="ddp", **options).fit(Model(), loader)
        """,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert script.process.wait(150) == 0
    seen, clusters = zip(*(json.loads((processes.folder / f"rank-{rank}").read_text()) for rank in (0, 1)))
    assert [sorted(first + second) for first, second in zip(*seen)] == [list(range(21))] * 2
    assert sum(clusters) == 1


def test_several_loaders_are_combined_and_resumed(tmp_path):
    class Both(Model):
        def training_step(self, batch):
            assert batch["sized"][1].tolist() == expected(True)[self.global_step][1]
            return super().training_step(batch["unsized"])

    def run(**options):
        model = Both()
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4)
        loaders = {name: fl.load(pipeline(name == "sized"), workers=0, to="torch") for name in ("sized", "unsized")}
        L.Trainer(max_epochs=EPOCHS, callbacks=[saver], **QUIET).fit(model, loaders, **options)
        return model.trained

    assert run() == expected(False)
    assert run(ckpt_path=tmp_path / "step=8.ckpt") == expected(False)[8:]
