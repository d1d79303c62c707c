"""Faulty setups of kinds that no experiment was written for, and that a general one must find.

They register with those of `setups.py`.
"""

import torch
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding

from tests.checking.setups import (
    cross_entropy,
    faulty,
    language_model,
    loop,
    own_loss,
    table,
    translator,
)
from tests.checking.twins import with_images


def changing(change):
    """`DataCollatorForSeq2Seq`, and then a function of its batch that gives some other keys."""

    def collator(tokenizer, *_):
        def collate(rows):
            batch = DataCollatorForSeq2Seq(tokenizer)(rows)
            return {**batch, **change(batch)}

        collate.tokenizer = tokenizer
        return collate

    return collator


@faulty("padding_changes_output")
def lstm_that_runs_along_the_batch(parts):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = parts.model("bert", "")
            self.lstm = torch.nn.LSTM(self.bert.config.hidden_size, 2, dtype=parts.dtype)  # no batch_first

        def forward(self, input_ids, attention_mask, labels=None, **others):
            logits = self.lstm(self.bert(input_ids, attention_mask).last_hidden_state)[0][:, 0]
            return {"logits": logits} | ({} if labels is None else {"loss": cross_entropy(logits, labels)})

    tokenizer = parts.tokenizer("bert")
    return parts.trainer(Classifier(), table(tokenizer, labels=[0, 1] * 4), DataCollatorWithPadding(tokenizer))


@faulty("padding_is_trained")
def mask_that_is_true_at_padding(parts):
    return language_model(parts, "llama", changing(lambda batch: {"attention_mask": 1 - batch["attention_mask"]}))


@faulty("padding_changes_output")
def positions_that_run_on_through_the_batch(parts):
    def positions(batch):
        return {"position_ids": torch.arange(batch["input_ids"].numel()).view_as(batch["input_ids"])}

    return language_model(parts, "gpt2", changing(positions))


@faulty("labels_overwritten")
def translator_that_is_taught_its_source(parts):
    def source(batch):
        return {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    return translator(parts, collator=changing(source))


@faulty("stop_token_not_trained")
def own_loss_that_ignores_the_pad_id_which_is_eos(parts):
    pad = parts.tokenizer("gpt2").pad_token_id

    def loss(logits, labels, *_):
        return cross_entropy(logits[:, :-1], labels.masked_fill(labels < 0, pad)[:, 1:], ignore_index=pad)

    return language_model(parts, "gpt2", kind=own_loss(loss))


@faulty("labels_overwritten")
def own_loss_that_flattens_labels_in_another_order(parts):
    kind = own_loss(lambda logits, labels, *_: cross_entropy(logits[:, :-1], labels[:, 1:].T))
    return language_model(parts, "llama", kind=kind)


@faulty("loss_depends_on_accumulation")
def squared_error_that_broadcasts(parts):
    tokenizer, kind = parts.tokenizer("bert"), own_loss(lambda logits, labels, *_: (logits - labels).square().mean())
    model, rows = (
        parts.model("bert", "ForSequenceClassification", num_labels=1),
        table(tokenizer, labels=[0.0, 3.0] * 4),
    )
    trainer = parts.trainer(model, rows, tokenizer=tokenizer, kind=kind, gradient_accumulation_steps=2)
    trainer.model_accepts_loss_kwargs = False
    return trainer


@faulty("model_sees_its_targets", "padding_changes_output")
def adapter_that_normalises_over_time(parts):
    model = parts.model("llama")
    norm = torch.nn.functional.instance_norm
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, states: norm(states.mT).mT)
    return language_model(parts, "llama", model=model)


@faulty("image_is_lost")
def projector_whose_weights_were_never_loaded(parts):
    trainer = with_images(parts)
    for weight in trainer.model.model.multi_modal_projector.requires_grad_(False).parameters():
        weight.zero_()
    return trainer


@faulty("padding_changes_output")
def collator_that_pads_with_another_rows_tokens(parts):
    """It fills a buffer that it has not cleared, and makes the mask from that."""
    tokenizer = parts.tokenizer("bert")

    def collate(rows):
        longest = max((row["input_ids"] for row in rows), key=len)
        ids = torch.tensor([row["input_ids"] + longest[len(row["input_ids"]) :] for row in rows])
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": torch.tensor([row["labels"] for row in rows])}

    return loop(
        parts.model("bert", "ForSequenceClassification"), table(tokenizer, labels=[0, 1] * 4), collate, tokenizer
    )
