"""A small BERT, its tokenizer and its data. As a script under torchrun, it writes down what each rank saw."""

import json
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
from accelerate import Accelerator

import feedline as fl
from feedline.huggingface import Trainer

ROWS, EVAL_ROWS, EPOCHS = 22, 9, 2
WORDS = ["[PAD]", "[UNK]", "good", "bad", "film"]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def collator():
    return transformers.DataCollatorWithPadding(tokenizer())


def dataset(rows):
    texts = [f"{WORDS[2 + row % 2]} " * (1 + row % 5) + "film" for row in range(rows)]
    return datasets.Dataset.from_dict(
        {**tokenizer()(texts), "label": [row % 2 for row in range(rows)], "ids": list(range(rows))}
    )


class Bert(transformers.BertForSequenceClassification):
    def __init__(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        super().__init__(transformers.BertConfig(vocab_size=len(WORDS), **sizes))
        self.trained, self.evaluated = [], []

    def forward(self, input_ids, attention_mask, labels, ids):
        (self.trained if self.training else self.evaluated).extend(ids.tolist())
        return super().forward(input_ids, attention_mask, labels=labels)


def trainer(folder, train, **options):
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": EPOCHS}
    args = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, learning_rate=0.01, dataloader_num_workers=1, **sizes, **options
    )
    val = fl.load(fl.indexed(dataset(EVAL_ROWS)), batch_size=4, collate_fn=collator(), workers=0, tail="uneven")
    return Trainer(Bert(), args, collator(), train, val)


def with_accelerate(resume):
    accelerator, model = Accelerator(cpu=True), Bert()
    options = {"batch_size": 4, "collate_fn": collator(), "workers": 0, "device": accelerator.device}
    loader = fl.load(fl.indexed(dataset(ROWS)).shuffle(seed=0), **options)
    wrapped, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state("accelerate")
    while loader.epoch < EPOCHS:
        for batch in loader:
            accelerator.backward(wrapped(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == 2:
                accelerator.save_state("accelerate")
    val = fl.load(fl.indexed(dataset(EVAL_ROWS)), **options)
    return model.trained, [row for batch in val for row in accelerator.gather_for_metrics(batch["ids"].tolist())]


if __name__ == "__main__":
    launched = trainer("trainer", fl.indexed(list(dataset(ROWS))).shuffle(seed=0), eval_strategy="epoch")
    launched.train()
    seen = {"trainer": launched.model.trained}
    seen["predicted"] = launched.predict(launched.eval_dataset).label_ids.tolist()
    seen["accelerate"], seen["gathered"] = with_accelerate(resume=False)
    seen["accelerate resumed"], _ = with_accelerate(resume=True)
    Path(f"rank-{launched.args.process_index}").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
