"""Training setups as users put them together, from parts of transformers, TRL and hfpad.

Each takes `Parts` and returns what `check` is called with. The tests give them tiny models; `python -m
tests.checking.sweep` gives them pretrained ones.
"""

import copy
import tempfile
from dataclasses import dataclass
from functools import cache

import datasets
import peft
import pytest
import torch
import transformers
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    default_data_collator,
)

import hfpad
from hfpad import Padding, Policy, tasks
from tests import support

QUESTIONS = [
    "Why?",
    "Is the Mumbai local always this full at rush hour, or did I pick a bad day?",
    "What is chai?",
    "How long does the monsoon last in the hills?",
    "Where do I change for the summit?",
    "May I bring a dog and two bicycles on the first train of the morning?",
    "Who drives?",
    "When does the last one leave?",
]
REPLIES = ["It rained.", "Yes", "Tea with milk, sugar and a handful of spices.", "About four months, most years."] * 2
TEXTS = [f"{question} {reply}" for question, reply in zip(QUESTIONS, REPLIES, strict=True)]
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    for question, reply in zip(QUESTIONS, REPLIES, strict=True)
]
TOKENIZERS = {"gpt2": "gpt2", "llama": "smollm", "bert": "bert", "t5": "t5"}
_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.1, "attn_pdrop": 0.1},
    "llama": {"attention_dropout": 0.1},
    "bert": {"hidden_dropout_prob": 0.1},
    "t5": {"dropout_rate": 0.1},
}
FAULTY, SOUND, SLOW = {}, {}, set()


def faulty(*kinds):
    """Register a setup with exactly the faults that it has."""
    return lambda setup: FAULTY.setdefault(setup.__name__, (setup, set(kinds)))[0]


def sound(setup):
    return SOUND.setdefault(setup.__name__, setup)


def slow(setup):
    """Leave a setup to `make sweep-check`."""
    SLOW.add(setup.__name__)
    return setup


@cache
def _tiny(kind, head, **settings):
    tokenizer = support.stock(support._TINY[kind][0])
    sizes = {**support._TINY[kind][1], "vocab_size": len(tokenizer), **_DROPOUT.get(kind, {})}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **ids, "initializer_range": 0.3, **settings})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(transformers, f"AutoModel{head}").from_config(config)


@dataclass
class Parts:
    """Models in training mode with dropout, and their tokenizers."""

    dtype: torch.dtype = torch.float32

    def model(self, kind, head="ForCausalLM", **settings):
        return self.tiny(kind, head, **settings)

    def tiny(self, kind, head, **settings):
        """Also in the sweep, which has no pretrained model of this kind."""
        return copy.deepcopy(_tiny(kind, head, **settings)).to(self.dtype).train()

    def tokenizer(self, kind, side="right"):
        tokenizer = copy.copy(support.stock(TOKENIZERS[kind]))
        tokenizer.padding_side = side
        return tokenizer

    def tok(self, kind, **policy):
        return support.tok(TOKENIZERS[kind], Policy(**policy))

    def arguments(self, kind=transformers.TrainingArguments, **settings):
        folder = f"{tempfile.gettempdir()}/hfpad-never-written"
        plain = {"per_device_train_batch_size": 4, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
        return kind(folder, **{**plain, "bf16": self.dtype == torch.bfloat16, "disable_tqdm": True, **settings})

    def trainer(self, model, rows, collator=None, *, tokenizer=None, kind=transformers.Trainer, **settings):
        arguments = self.arguments(**settings)
        return kind(model, arguments, data_collator=collator, train_dataset=rows, processing_class=tokenizer)

    def trl(self, name, columns, *, kind="llama", model=None, tokenizer=None, models=(), **settings):
        trl = pytest.importorskip("trl", "1")
        trainer, tokenizer = getattr(trl, f"{name}Trainer"), tokenizer or self.tokenizer(kind)
        arguments = self.arguments(getattr(trl, f"{name}Config"), **settings)
        rows, model = datasets.Dataset.from_dict(columns), model or self.model(kind)
        return trainer(model=model, args=arguments, train_dataset=rows, processing_class=tokenizer, **dict(models))

    def prepared(self, kind, head, task, columns, *, policy=None, max_tokens=96, model=None, **settings):
        """A run as the recipes make it."""
        tok = self.tok(kind, **policy or {})
        rows = tok.prepare(datasets.Dataset.from_dict(columns), task)
        arguments = self.arguments(gradient_accumulation_steps=2, **settings)
        model = model or self.model(kind, head)
        return hfpad.Trainer(model, arguments, train_dataset=rows, processing_class=tok, max_tokens=max_tokens)


def table(tokenizer, texts=TEXTS, *, eos=False, labels=None, **options):
    """Tokenized rows. `labels` is a list, or a function of a row's ids."""
    columns = dict(tokenizer([text + tokenizer.eos_token if eos else text for text in texts], **options))
    if labels is not None:
        columns["labels"] = list(map(labels, columns["input_ids"])) if callable(labels) else labels
    return datasets.Dataset.from_dict(columns)


def language_model(parts, family, collator=DataCollatorForSeq2Seq, side="right", labels=list, **settings):
    tokenizer = parts.tokenizer(family, side)
    rows = table(tokenizer, eos=True, labels=labels)
    return parts.trainer(settings.pop("model", None) or parts.model(family), rows, collator(tokenizer), **settings)


def classifier(parts, side="right", family="bert", **settings):
    tokenizer = parts.tokenizer(family, side)
    model, rows = parts.model(family, "ForSequenceClassification"), table(tokenizer, labels=[0, 1] * 4)
    return parts.trainer(model, rows, tokenizer=tokenizer, **settings)


def tagger(parts, pad_label=-100, **settings):
    tokenizer = parts.tokenizer("bert")
    rows = table(tokenizer, labels=lambda ids: [-100, *(number % 2 for number in ids[1:-1]), -100])
    collator = DataCollatorForTokenClassification(tokenizer, label_pad_token_id=pad_label)
    return parts.trainer(parts.model("bert", "ForTokenClassification"), rows, collator, **settings)


def translator(parts, side="right", collator=DataCollatorForSeq2Seq, **target_options):
    tokenizer, model = parts.tokenizer("t5", side), parts.model("t5", "ForSeq2SeqLM")
    rows = table(tokenizer, QUESTIONS, labels=tokenizer(REPLIES, **target_options)["input_ids"])
    arguments = parts.arguments(transformers.Seq2SeqTrainingArguments)
    return transformers.Seq2SeqTrainer(model, arguments, collator(tokenizer, model), train_dataset=rows)


def loop(model, rows, collator, tokenizer=None):
    return model, {"dataset": rows, "collator": collator, "tokenizer": tokenizer, "batch_size": 4}


def stock_lm(tokenizer):
    return DataCollatorForLanguageModeling(tokenizer, mlm=False)


def padded(tokenizer, rows):
    """Ids as a hand-written collator pads them."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id)


def named(trainer, names, model_names=None):
    trainer.train_dataset = trainer.train_dataset.cast_column("labels", datasets.ClassLabel(names=names))
    if model_names:
        trainer.model.config.id2label = dict(enumerate(model_names))
        trainer.model.config.label2id = {name: number for number, name in enumerate(model_names)}
    return trainer


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, init_lora_weights=False))


def own_loss(loss, base=transformers.Trainer):
    """A Trainer whose `compute_loss` is `loss(logits, labels, inputs, num_items_in_batch)`."""

    class Own(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return loss(model(**inputs).logits.float(), labels, inputs, num_items_in_batch)

    return Own


def cross_entropy(logits, labels, **options):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)


# Faulty setups


@faulty("stop_token_not_trained")
def lm_collator_with_eos_as_pad(parts):
    return language_model(parts, "gpt2", stock_lm, labels=None)


@faulty("stop_token_not_trained")
def lm_collator_on_chats(parts):
    tokenizer = parts.tokenizer("llama")
    rows = table(tokenizer, tokenizer.apply_chat_template(CHATS, tokenize=False))
    return parts.trainer(parts.model("llama"), rows, stock_lm(tokenizer))


@faulty("stop_token_not_trained")
def texts_without_eos(parts):
    tokenizer = parts.tokenizer("gpt2")
    return loop(parts.model("gpt2"), table(tokenizer, labels=list), DataCollatorForSeq2Seq(tokenizer))


@faulty("stop_token_not_trained")
def targets_without_special_tokens(parts):
    return translator(parts, add_special_tokens=False)


@faulty("examples_see_each_other")
def flattening_on_sdpa(parts):
    tokenizer = parts.tokenizer("llama")
    return loop(parts.model("llama"), table(tokenizer, eos=True), DataCollatorWithFlattening(), tokenizer)


@faulty("examples_see_each_other")
def flattening_with_a_cache_in_the_trainer(parts):
    return language_model(parts, "gpt2", lambda _: DataCollatorWithFlattening(), use_cache=True)


@faulty("examples_see_each_other")
def flattening_without_position_ids(parts):
    return language_model(parts, "llama", lambda _: DataCollatorWithFlattening(return_position_ids=False))


@faulty("examples_see_each_other")
def packs_through_a_padding_collator(parts):
    trl = pytest.importorskip("trl", "1")
    tokenizer = parts.tokenizer("llama")
    rows = trl.pack_dataset(table(tokenizer, eos=True, labels=list), 48)
    return parts.trainer(parts.model("llama"), rows, DataCollatorForSeq2Seq(tokenizer))


@faulty("examples_see_each_other")
def sft_with_wrapped_packing(parts):
    return parts.trl("SFT", {"text": TEXTS}, packing=True, packing_strategy="wrapped", max_length=40)


@faulty("padding_changes_output", "padding_is_trained")
def left_padding_on_gpt2(parts):
    return language_model(parts, "gpt2", side="left")


@faulty("padding_changes_output", "padding_is_trained")
def left_padding_by_a_stock_collator_in_hfpads_trainer(parts):
    return language_model(parts, "gpt2", side="left", kind=hfpad.Trainer)


@faulty("padding_is_trained")
def left_padding_on_llama(parts):
    return language_model(parts, "llama", side="left")


@faulty("padding_changes_output")
def left_padding_on_bert(parts):
    return classifier(parts, "left")


@faulty("padding_changes_output")
def left_padding_on_t5(parts):
    return translator(parts, "left")


@faulty("padding_changes_output")
def mask_left_out_of_the_format(parts):
    tokenizer = parts.tokenizer("bert")
    rows = table(tokenizer, labels=[0, 1] * 4, padding="max_length", max_length=32)
    return parts.trainer(
        parts.model("bert", "ForSequenceClassification", pad_token_id=0), rows.select_columns(["input_ids", "labels"])
    )


@faulty("padding_changes_output")
def loss_that_drops_the_mask(parts):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"])

    return classifier(parts, kind=Own)


@faulty("padding_changes_output")
def decoder_classifier_with_another_pad_id(parts):
    tokenizer = parts.tokenizer("gpt2")
    model = parts.model("gpt2", "ForSequenceClassification", pad_token_id=0)
    return loop(model, table(tokenizer, labels=[0, 1] * 4), DataCollatorWithPadding(tokenizer))


@faulty("padding_changes_output")
def mask_made_from_the_pad_id(parts):
    tokenizer = parts.tokenizer("llama")

    def collate(rows):
        batch = DataCollatorForSeq2Seq(tokenizer)(rows)
        return {**batch, "attention_mask": batch["input_ids"].ne(tokenizer.pad_token_id)}

    rows = table(tokenizer, tokenizer.apply_chat_template(CHATS, tokenize=False), labels=list)
    return loop(parts.model("llama"), rows, collate, tokenizer)


@faulty("padding_is_trained")
def labels_copied_from_padded_ids(parts):
    tokenizer = parts.tokenizer("gpt2")
    rows = table(tokenizer, eos=True, labels=list, padding="max_length", max_length=32)
    return parts.trainer(parts.model("gpt2"), rows, default_data_collator, tokenizer=tokenizer)


@faulty("padding_is_trained")
def collator_with_no_mask_and_copied_labels(parts):
    tokenizer = parts.tokenizer("llama")

    def collate(rows):
        return dict.fromkeys(["input_ids", "labels"], padded(tokenizer, rows))

    return loop(parts.model("llama"), table(tokenizer, eos=True), collate, tokenizer)


@faulty("padding_is_trained")
def sft_on_rows_that_are_padded_already(parts):
    tokenizer = parts.tokenizer("llama")
    rows = table(tokenizer, eos=True).map(lambda rows: tokenizer.pad(dict(rows)), batched=True, batch_size=3)
    return parts.trl("SFT", rows.to_dict())


@faulty("padding_is_trained")
def targets_padded_by_the_tokenizer(parts):
    return translator(parts, padding="max_length", max_length=24)


@faulty("padding_is_trained")
def tags_padded_with_zero(parts):
    return tagger(parts, pad_label=0)


@faulty("padding_is_trained")
def tags_padded_with_zero_under_an_own_loss(parts):
    return tagger(parts, pad_label=0, kind=own_loss(lambda logits, labels, *_: cross_entropy(logits, labels)))


@faulty("no_targets")
def prompts_that_fill_the_limit(parts):
    tokenizer = parts.tokenizer("gpt2")
    rows = table(tokenizer, eos=True, truncation=True, max_length=14)
    prompts = map(len, tokenizer(QUESTIONS)["input_ids"])
    labels = [[-100] * min(prompt, 14) + ids[prompt:] for prompt, ids in zip(prompts, rows["input_ids"], strict=True)]
    return parts.trainer(parts.model("gpt2"), rows.add_column("labels", labels), DataCollatorForSeq2Seq(tokenizer))


@faulty("no_targets")
def language_model_without_labels(parts):
    return language_model(parts, "gpt2", DataCollatorWithPadding, labels=None)


@faulty("no_targets")
def answers_looked_for_in_the_question(parts):
    tokenizer = parts.tokenizer("bert")
    rows = tokenizer(["?"] * 8, TEXTS)
    places = [rows.char_to_token(row, len(question) + 1) or 0 for row, question in enumerate(QUESTIONS)]
    rows = datasets.Dataset.from_dict({**rows, "start_positions": places, "end_positions": places})
    return parts.trainer(parts.model("bert", "ForQuestionAnswering"), rows, tokenizer=tokenizer)


@faulty("labels_shifted_twice")
def labels_shifted_in_the_dataset(parts):
    return language_model(parts, "gpt2", labels=lambda ids: [*ids[1:], -100])


@faulty("labels_shifted_twice")
def labels_shifted_for_an_own_loss_that_shifts(parts):
    kind = own_loss(lambda logits, labels, *_: cross_entropy(logits[:, :-1], labels[:, 1:]))
    return language_model(parts, "llama", labels=lambda ids: [*ids[1:], -100], kind=kind)


@faulty("loss_depends_on_accumulation")
def tagger_under_accumulation(parts):
    return tagger(parts, gradient_accumulation_steps=2)


@faulty("loss_depends_on_accumulation")
def masked_lm_under_accumulation(parts):
    tokenizer = parts.tokenizer("bert")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=1)
    return parts.trainer(parts.model("bert", "ForMaskedLM"), table(tokenizer), collator, gradient_accumulation_steps=4)


@faulty("loss_depends_on_accumulation")
def own_loss_that_ignores_the_count(parts):
    kind = own_loss(lambda logits, labels, *_: cross_entropy(logits[:, :-1], labels[:, 1:]))
    return language_model(parts, "llama", kind=kind, gradient_accumulation_steps=2)


@faulty("predictions_out_of_order")
def grouping_by_length(parts):
    return classifier(parts, train_sampling_strategy="group_by_length")


@faulty("double_bos")
def chat_text_tokenized_with_special_tokens(parts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(support.NAMES["smollm"], add_bos_token=True)
    rows = table(tokenizer, tokenizer.apply_chat_template(CHATS, tokenize=False), labels=list)
    return parts.trainer(parts.model("llama"), rows, DataCollatorForSeq2Seq(tokenizer))


@faulty("double_bos")
def prompt_and_reply_tokenized_apart(parts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(support.NAMES["smollm"], add_bos_token=True)
    prompts, replies = (tokenizer(texts)["input_ids"] for texts in (QUESTIONS, REPLIES))
    rows = [
        {"input_ids": [*prompt, *reply, 2], "labels": [-100] * len(prompt) + [*reply, 2]}
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    return parts.trainer(parts.model("llama"), rows, DataCollatorForSeq2Seq(tokenizer))


@faulty("double_bos")
def cls_typed_into_the_text(parts):
    tokenizer = parts.tokenizer("bert")
    rows = table(tokenizer, [f"[CLS] {text} [SEP]" for text in TEXTS], labels=[0, 1] * 4)
    return parts.trainer(parts.model("bert", "ForSequenceClassification"), rows, tokenizer=tokenizer)


@faulty("ids_outside_vocabulary")
def pad_token_added_without_resizing(parts):
    tokenizer = copy.deepcopy(parts.tokenizer("gpt2"))
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    return parts.trainer(parts.model("gpt2"), table(tokenizer, eos=True), stock_lm(tokenizer))


@faulty("ids_outside_vocabulary")
def tokenizer_of_another_model(parts):
    tokenizer = parts.tokenizer("gpt2")
    return parts.trainer(
        parts.model("bert", "ForSequenceClassification"), table(tokenizer, labels=[0, 1] * 4), tokenizer=tokenizer
    )


@faulty("label_names_disagree")
def labels_in_another_order_than_the_head(parts):
    return named(classifier(parts), ["pos", "neg"], ["NEGATIVE", "POSITIVE"])


@faulty("label_names_disagree")
def splits_encoded_one_by_one(parts):
    trainer = named(classifier(parts), ["bad", "good"])
    trainer.eval_dataset = trainer.train_dataset.cast_column("labels", datasets.ClassLabel(names=["good", "so-so"]))
    return trainer


@faulty("label_names_disagree")
def classes_numbered_from_one(parts):
    trainer = classifier(parts)
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": row["labels"] + 1})
    return trainer


# Sound setups: the recipes


@sound
def classify_recipe(parts):
    columns = {"text": TEXTS, "label": ["yes", "no"] * 4}
    task = tasks.Classification("text", label="label")
    return parts.prepared("bert", "ForSequenceClassification", task, columns, train_sampling_strategy="group_by_length")


@sound
def tag_recipe(parts):
    words = [text.split() for text in TEXTS]
    columns = {"words": words, "tags": [["B" if word.istitle() else "O" for word in each] for each in words]}
    policy = {"max_length": 16, "windows": hfpad.Windows(4), "padding": Padding("free")}
    task = tasks.TokenClassification("words", tags="tags")
    return parts.prepared("bert", "ForTokenClassification", task, columns, policy=policy)


@sound
def answer_recipe(parts):
    answers = [
        {"text": [reply], "answer_start": [text.index(reply)]} for text, reply in zip(TEXTS, REPLIES, strict=True)
    ]
    columns = {"question": ["What?"] * 8, "context": TEXTS, "answers": answers}
    return parts.prepared("bert", "ForQuestionAnswering", tasks.QuestionAnswering(answers="answers"), columns)


@sound
def chat_recipe(parts):
    return parts.prepared("llama", "ForCausalLM", tasks.Chat(), {"messages": CHATS}, max_tokens=160)


@sound
def chat_recipe_without_padding(parts):
    policy = {"padding": Padding("free")}
    return parts.prepared("llama", "ForCausalLM", tasks.Chat(), {"messages": CHATS}, policy=policy, max_tokens=160)


@sound
def seq2seq_recipe(parts):
    task = tasks.Seq2Seq("source", target="target")
    return parts.prepared("t5", "ForSeq2SeqLM", task, {"source": QUESTIONS, "target": REPLIES}, max_tokens=64)


@sound
def perplexity_recipe(parts):
    policy = {"max_length": 12, "windows": hfpad.Windows(4)}
    return parts.prepared("gpt2", "ForCausalLM", tasks.CausalLM(), {"text": TEXTS}, policy=policy, max_tokens=48)


@sound
def generate_recipe(parts):
    tok, model = parts.tok("gpt2", padding=Padding(side="left")), parts.model("gpt2")
    tok.configure(model)
    return loop(model, TEXTS, tok, tok)


@sound
def search_recipe(parts):
    tok = parts.tok("bert")
    chunks = [chunk["text"] for chunk in hfpad.chunk(tok, " ".join(TEXTS), max_length=16)]
    return loop(parts.model("bert", ""), chunks, tok, tok)


# Sound setups: other uses of hfpad


@sound
def hfpad_loader_on_the_left(parts):
    tok, model = parts.tok("gpt2", padding=Padding(side="left")), parts.model("gpt2")
    tok.configure(model)
    rows = tok.prepare(datasets.Dataset.from_dict({"text": TEXTS}), tasks.CausalLM())
    return model, {"dataset": hfpad.make_loader(rows, tok, batch_size=4), "tokenizer": tok}


@sound
def hfpad_packs(parts):
    trainer = parts.prepared(
        "gpt2", "ForCausalLM", tasks.CausalLM(), {"text": TEXTS}, policy={"padding": Padding("free")}
    )
    trainer.train_dataset = hfpad.pack(trainer.train_dataset, 32, concatenate=True)
    return trainer


@sound
def hfpad_sharing_prefixes(parts):
    model, policy = parts.model("llama", attention_dropout=0.0), {"padding": Padding("free")}
    return parts.prepared("llama", None, tasks.Chat(), {"messages": CHATS}, policy=policy, model=model, max_tokens=160)


@sound
def hfpad_masked_stream(parts):
    tok = parts.tok("bert")
    rows = tok.prepare(
        datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(), tasks.MaskedLM(probability=0.3)
    )
    model = parts.model("bert", "ForMaskedLM")
    return parts.trainer(model, rows, tokenizer=tok, kind=hfpad.Trainer, max_steps=2, gradient_accumulation_steps=2)


@sound
def hfpad_with_a_loss_set_on_the_trainer(parts):
    def compute_loss(model, inputs, **kwargs):
        return cross_entropy(model(**inputs).logits.float(), inputs["labels"])

    trainer = language_model(parts, "llama", labels=lambda ids: [*ids[1:], -100], kind=hfpad.Trainer)
    trainer.compute_loss = compute_loss
    return trainer


@sound
def hfpad_multiple_choice(parts):
    columns = {"context": QUESTIONS, "choices": [[reply, "No"] for reply in REPLIES], "label": [0] * 8}
    return parts.prepared(
        "bert", "ForMultipleChoice", tasks.MultipleChoice("context", choices="choices", label="label"), columns
    )


@sound
def hfpad_with_labels_in_another_order(parts):
    model = parts.model("bert", "ForSequenceClassification")
    model.config.id2label, model.config.label2id = {0: "yes", 1: "no"}, {"yes": 0, "no": 1}
    task = tasks.Classification("text", label="label")
    return parts.prepared("bert", None, task, {"text": TEXTS, "label": ["yes", "no"] * 4}, model=model)


# Sound setups without hfpad


@sound
def stock_classifier(parts):
    return named(classifier(parts), ["neg", "pos"], ["NEGATIVE", "POSITIVE"])


@sound
def stock_decoder_classifier(parts):
    return classifier(parts, family="gpt2")


@sound
def stock_tagger(parts):
    return tagger(parts)


@sound
def stock_translator(parts):
    return translator(parts)


@sound
def stock_lora_under_accumulation(parts):
    return language_model(parts, "llama", model=lora(parts.model("llama")), gradient_accumulation_steps=2)


@sound
def stock_prompt_tuning(parts):
    model = peft.get_peft_model(
        parts.model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    return language_model(parts, "llama", model=model)


@sound
def stock_blocks_with_empty_documents(parts):
    tokenizer = parts.tokenizer("gpt2")
    ids = tokenizer((tokenizer.eos_token * 4).join(TEXTS))["input_ids"]
    blocks = [ids[start : start + 12] for start in range(0, len(ids) - 12, 12)]
    rows = datasets.Dataset.from_dict({"input_ids": blocks, "labels": blocks})
    return parts.trainer(parts.model("gpt2"), rows, default_data_collator, tokenizer=tokenizer)


@sound
def stock_masked_stream(parts):
    tokenizer = parts.tokenizer("bert")
    rows = table(tokenizer).to_iterable_dataset(2).shuffle(seed=0)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=1)
    return parts.trainer(parts.model("bert", "ForMaskedLM"), rows, collator, max_steps=3)


@sound
def flattening_with_checkpointing(parts):
    model, tokenizer = parts.model("llama"), parts.tokenizer("llama")
    model.gradient_checkpointing_enable()
    return loop(model, table(tokenizer, eos=True), DataCollatorWithFlattening(), tokenizer)


@sound
def own_loss_on_shifted_labels(parts):
    kind = own_loss(lambda logits, labels, *_: cross_entropy(logits, labels))
    return language_model(parts, "llama", labels=lambda ids: [*ids[1:], -100], kind=kind)


@sound
def own_loss_that_masks_the_padding(parts):
    def loss(logits, labels, inputs, count):
        return cross_entropy(logits, labels.masked_fill(inputs["attention_mask"] == 0, -100))

    return tagger(parts, pad_label=0, kind=own_loss(loss))


@sound
def own_loss_that_is_a_mean_over_rows(parts):
    def loss(logits, labels, inputs, count):
        return torch.stack([cross_entropy(*row) for row in zip(logits, labels, strict=True)]).mean()

    trainer = tagger(parts, kind=own_loss(loss), gradient_accumulation_steps=2)
    trainer.model_accepts_loss_kwargs = False
    return trainer


@sound
def sft(parts):
    return parts.trl("SFT", {"messages": CHATS}, gradient_accumulation_steps=2)


@sound
def sft_with_packing(parts):
    return parts.trl("SFT", {"text": TEXTS * 3}, packing=True, max_length=40)


@sound
def sft_without_padding(parts):
    return parts.trl("SFT", {"text": TEXTS}, kind="gpt2", padding_free=True, max_length=None, pad_to_multiple_of=16)


@sound
def sft_on_completions(parts):
    return parts.trl("SFT", {"prompt": QUESTIONS, "completion": [f" {reply}" for reply in REPLIES]})


@sound
def sft_on_replies(parts):
    tokenizer = parts.tokenizer("llama")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{{ '\\n' }}{% endfor %}"
    )
    return parts.trl("SFT", {"messages": CHATS}, tokenizer=tokenizer, assistant_only_loss=True)


PREFERENCES = {"prompt": QUESTIONS, "chosen": [f" {reply}" for reply in REPLIES], "rejected": [" No"] * 8}


@sound
def dpo_with_lora(parts):
    return parts.trl("DPO", PREFERENCES, model=lora(parts.model("llama")), gradient_accumulation_steps=2)


@sound
def dpo_with_a_reference_model(parts):
    return parts.trl("DPO", PREFERENCES, models={"ref_model": parts.model("llama")}, gradient_accumulation_steps=2)


@sound
def reward(parts):
    model = parts.model("llama", "ForSequenceClassification", num_labels=1)
    return parts.trl("Reward", PREFERENCES, model=model, gradient_accumulation_steps=2)


def checked(setup):
    subject, options = setup if isinstance(setup, tuple) else (setup, {})
    return hfpad.check(subject, **options)
