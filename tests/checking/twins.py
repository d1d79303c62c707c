"""Setups for the experiments of `check`: each fault beside the sound setup that it differs from in one thing.

They register with those of `setups.py`. The `slow` ones run only in `make sweep-check`.
"""

import copy
import importlib
import tempfile
from functools import cache
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, DataCollatorWithPadding

import hfpad
from hfpad import Padding, Policy
from tests import support
from tests.checking.setups import (
    CHATS,
    PREFERENCES,
    QUESTIONS,
    REPLIES,
    TEXTS,
    classifier,
    cross_entropy,
    faulty,
    language_model,
    loop,
    own_loss,
    slow,
    sound,
    stock_lm,
    table,
    tagger,
    translator,
)

# The model is shown its targets


def feeding_the_decoder(make):
    def collator(tokenizer, model):
        def collate(rows):
            batch = DataCollatorForSeq2Seq(tokenizer)(rows)
            return {**batch, "decoder_input_ids": make(model, batch["labels"])}

        collate.tokenizer = tokenizer
        return collate

    return collator


@faulty("model_sees_its_targets")
def decoder_fed_its_labels(parts):
    return translator(parts, collator=feeding_the_decoder(lambda model, labels: labels.clamp(min=0)))


@sound
def decoder_fed_its_labels_shifted(parts):
    return translator(parts, collator=feeding_the_decoder(lambda m, ids: m.prepare_decoder_input_ids_from_labels(ids)))


def bert_on_next_tokens(parts, kind=transformers.Trainer, **settings):
    tokenizer = parts.tokenizer("bert")
    model = parts.tiny("bert", "ForCausalLM", initializer_range=0.02, **settings)
    return parts.trainer(model, table(tokenizer), stock_lm(tokenizer), kind=kind)


@faulty("model_sees_its_targets")
def bert_without_is_decoder(parts):
    return bert_on_next_tokens(parts)


@sound
def bert_with_is_decoder(parts):
    return bert_on_next_tokens(parts, is_decoder=True)


def packs_under_a_mask(parts, shape):
    tokenizer, model = parts.tokenizer("llama"), parts.model("llama")

    def collate(rows):
        batch = transformers.DataCollatorWithFlattening()(rows)
        sequence = (batch["position_ids"][0] == 0).cumsum(0)
        is_seen = shape(sequence[:, None] == sequence)[None, None]
        mask = torch.zeros(is_seen.shape, dtype=model.dtype).masked_fill(~is_seen, torch.finfo(model.dtype).min)
        return {**batch, "attention_mask": mask}

    return loop(model, table(tokenizer, eos=True), collate, tokenizer)


@faulty("model_sees_its_targets")
def block_mask_that_is_not_causal(parts):
    return packs_under_a_mask(parts, lambda blocks: blocks)


@slow
@faulty("model_sees_its_targets")
def block_mask_that_is_off_by_one(parts):
    return packs_under_a_mask(parts, lambda blocks: blocks.tril(1))


@sound
def block_mask_that_is_causal(parts):
    return packs_under_a_mask(parts, torch.tril)


@faulty("model_sees_its_targets")
def own_loss_that_does_not_shift(parts):
    return language_model(parts, "llama", kind=own_loss(lambda logits, labels, *_: cross_entropy(logits, labels)))


@faulty("model_sees_its_targets")
def masked_lm_that_masks_nothing(parts):
    tokenizer = parts.tokenizer("bert")
    return parts.trainer(parts.model("bert", "ForMaskedLM"), table(tokenizer), stock_lm(tokenizer))


class OwnLanguageModel(torch.nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.embedding, self.head, self.is_causal = torch.nn.Embedding(50257, 8), torch.nn.Linear(8, 50257), is_causal

    def forward(self, input_ids, attention_mask, labels=None):
        states, is_seen = self.embedding(input_ids), attention_mask[:, None].bool().expand(-1, input_ids.shape[1], -1)
        attend = torch.nn.functional.scaled_dot_product_attention
        logits = self.head(attend(states, states, states, is_seen.tril() if self.is_causal else is_seen))
        loss = None if labels is None else cross_entropy(logits[:, :-1].float(), labels[:, 1:])
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def own_language_model(parts, is_causal):
    tokenizer = parts.tokenizer("gpt2")
    rows = table(tokenizer, eos=True, labels=list)
    return loop(OwnLanguageModel(is_causal).to(parts.dtype), rows, DataCollatorForSeq2Seq(tokenizer))


@faulty("model_sees_its_targets")
def own_model_without_a_causal_mask(parts):
    return own_language_model(parts, is_causal=False)


@sound
def own_model_with_a_causal_mask(parts):
    return own_language_model(parts, is_causal=True)


@slow
@sound
def mixture_of_experts_under_accumulation(parts):
    model = parts.tiny("mixtral", "ForCausalLM")
    return language_model(parts, "llama", model=model, gradient_accumulation_steps=2)


# The labels that reach the loss


def with_hidden_prompts(parts, collator, **settings):
    tokenizer = copy.deepcopy(parts.tokenizer("llama")) if collator is stock_lm else parts.tokenizer("llama")
    tokenizer.pad_token = "<|endoftext|>" if collator is stock_lm else tokenizer.pad_token
    rows = table(tokenizer, eos=True, padding="max_length", max_length=32)
    prompts = map(len, tokenizer(QUESTIONS)["input_ids"])
    labels = [
        [number if real and place >= prompt else -100 for place, (number, real) in enumerate(zip(*row, strict=True))]
        for prompt, *row in zip(prompts, rows["input_ids"], rows["attention_mask"], strict=True)
    ]
    return parts.trainer(parts.model("llama"), rows.add_column("labels", labels), collator(tokenizer), **settings)


@faulty("labels_overwritten")
def hidden_prompts_under_the_lm_collator(parts):
    return with_hidden_prompts(parts, stock_lm)


@sound
def hidden_prompts_under_a_collator_that_keeps_them(parts):
    return with_hidden_prompts(parts, DataCollatorForSeq2Seq)


@faulty("labels_overwritten")
def own_loss_that_trains_on_the_ids(parts):
    def loss(logits, labels, inputs, count):
        return cross_entropy(
            logits[:, :-1], inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)[:, 1:]
        )

    return with_hidden_prompts(parts, DataCollatorForSeq2Seq, kind=own_loss(loss))


@sound
def own_loss_that_distils(parts):
    def loss(logits, labels, *_):
        teacher = torch.arange(logits.shape[-1]).float().sin().softmax(-1).expand_as(logits)[:, 1:]
        return -(teacher * logits[:, :-1].log_softmax(-1)).sum(-1)[labels[:, 1:] != -100].mean()

    return with_hidden_prompts(parts, DataCollatorForSeq2Seq, kind=own_loss(loss))


@slow
@sound
def label_smoothing(parts):
    return with_hidden_prompts(parts, DataCollatorForSeq2Seq, label_smoothing_factor=0.1)


@faulty("labels_overwritten")
def collator_that_sorts_all_but_the_labels(parts):
    trainer, pad = classifier(parts), DataCollatorWithPadding(parts.tokenizer("bert"))

    def collate(rows):
        batch = pad(sorted(rows, key=lambda row: len(row["input_ids"])))
        return {**batch, "labels": torch.tensor([row["labels"] for row in rows])}

    trainer.data_collator = collate
    return trainer


@slow
@sound
def masked_lm_on_rows_with_copied_labels(parts):
    tokenizer = parts.tokenizer("bert")
    rows = table(tokenizer, labels=list, padding="max_length", max_length=32)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=1)
    return parts.trainer(parts.model("bert", "ForMaskedLM"), rows, collator)


def chats(parts, labels_of, *, format_of=None):
    """`labels_of(ids, first)` is given where the reply begins."""
    tokenizer, rows = parts.tokenizer("llama"), []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
        prompt = format_of(chat[0]["content"]) if format_of else prompt
        ids = tokenizer(f"{prompt}{chat[1]['content']} And so on.{tokenizer.eos_token}")["input_ids"]
        labels = labels_of(ids, len(tokenizer(prompt)["input_ids"]))
        messages = [chat[0], {**chat[1], "content": f"{chat[1]['content']} And so on."}]
        rows.append({"input_ids": ids, "labels": labels, **({"messages": messages} if format_of else {})})
    return parts.trainer(parts.model("llama"), datasets.Dataset.from_list(rows), DataCollatorForSeq2Seq(tokenizer))


def all_but_the_reply(ids, first):
    return [*ids[:first], *[-100] * (len(ids) - first - 1), ids[-1]]


@faulty("wrong_turns_trained")
def chats_that_train_the_user(parts):
    return chats(parts, all_but_the_reply)


@faulty("wrong_turns_trained")
def chats_in_a_format_of_ones_own_that_train_the_user(parts):
    return chats(parts, all_but_the_reply, format_of="### Question\n{}\n### Answer\n".format)


@faulty("wrong_turns_trained")
def chats_whose_prompt_is_counted_one_too_long(parts):
    return chats(parts, lambda ids, first: [-100] * (first + 1) + ids[first + 1 :])


@sound
def chats_that_train_the_reply(parts):
    return chats(parts, lambda ids, first: [-100] * first + ids[first:])


# Splitting a step


def with_class_weights(parts, base=transformers.Trainer, **settings):
    loss = own_loss(lambda logits, labels, *_: cross_entropy(logits, labels, weight=torch.tensor([1.0, 5.0])), base)
    trainer = classifier(parts, kind=loss, **{"gradient_accumulation_steps": 2, **settings})
    trainer.model_accepts_loss_kwargs = False
    return trainer


@faulty("loss_depends_on_accumulation")
def class_weights_under_accumulation(parts):
    return with_class_weights(parts)


@sound
def class_weights_in_hfpads_trainer(parts):
    return with_class_weights(parts, hfpad.Trainer)


def mean_over_rows(logits, labels, *_):
    return torch.stack([cross_entropy(*row) for row in zip(logits, labels, strict=True)]).mean()


@faulty("loss_depends_on_accumulation")
def mean_over_rows_that_is_added_up(parts):
    return tagger(parts, kind=own_loss(mean_over_rows), gradient_accumulation_steps=2)


@faulty("loss_depends_on_accumulation")
def mean_over_rows_that_is_declared_one_over_tokens(parts):
    trainer = tagger(parts, kind=own_loss(mean_over_rows, hfpad.Trainer), gradient_accumulation_steps=2)
    arguments = trainer.model, trainer.args, trainer.data_collator, trainer.train_dataset
    return type(trainer)(*arguments, loss_unit="token")


@sound
def mean_over_rows_in_hfpads_trainer(parts):
    return tagger(parts, kind=own_loss(mean_over_rows, hfpad.Trainer), gradient_accumulation_steps=2)


@sound
def stream_in_batches_of_one_row(parts):
    tok, settings = parts.tok("llama"), {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    rows = tok.prepare(datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(), hfpad.tasks.CausalLM())
    return parts.trainer(parts.model("llama"), rows, tokenizer=tok, kind=hfpad.Trainer, max_steps=2, **settings)


@slow
@sound
def own_loss_that_divides_by_the_configured_steps(parts):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).loss / self.args.gradient_accumulation_steps

    return classifier(parts, kind=Own, gradient_accumulation_steps=8)


# Images

IMAGE = "<|endoftext|>"


@cache
def _llava():
    tokenizer = copy.deepcopy(support.stock("smollm"))
    number, small = tokenizer.convert_tokens_to_ids(IMAGE), {**support._ENCODER, "initializer_range": 0.3}
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, image_token=IMAGE, **settings)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=4, **small),
        text_config=transformers.LlamaConfig(vocab_size=len(tokenizer), **small),
        image_token_index=number,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.LlavaForConditionalGeneration(config), processor


def with_images(parts, *, after=dict, images_of=list, text="{image}{text}", kinds=8, trains_images=False, **settings):
    """A user's collator around a stock processor. `images_of` and `after` change what goes in and what comes out."""
    pillow = pytest.importorskip("PIL.Image")
    (model, processor), random = _llava(), np.random.default_rng(0)
    images = [pillow.fromarray(random.integers(0, 255, (20, 24, 3), np.uint8)) for _ in range(kinds)]
    rows = [{"text": each, "image": images[number % kinds]} for number, each in enumerate(TEXTS)]

    def collate(rows):
        texts = [text.format(image=IMAGE, text=row["text"] + processor.tokenizer.eos_token) for row in rows]
        batch = processor(images_of([row["image"] for row in rows]), texts, padding=True, return_tensors="pt")
        is_hidden = (batch["attention_mask"] == 0) | (batch["input_ids"] == processor.image_token_id) & ~trains_images
        return after({**batch, "labels": batch["input_ids"].masked_fill(is_hidden.bool(), -100)})

    model = copy.deepcopy(model).to(parts.dtype).train()
    return parts.trainer(model, rows, collate, tokenizer=processor, remove_unused_columns=False, **settings)


@faulty("image_is_lost")
def image_tokens_without_pixels(parts):
    return with_images(parts, after=lambda batch: {name: batch[name] for name in batch if name != "pixel_values"})


@faulty("image_is_lost")
def every_row_gets_the_first_image(parts):
    return with_images(parts, images_of=lambda images: images[:1] * len(images))


@slow
@faulty("image_is_lost")
def image_after_the_reply(parts):
    return with_images(parts, text="{text}{image}")


@slow
@faulty("image_is_lost")
def loss_that_drops_the_pixels(parts):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(inputs["input_ids"], attention_mask=inputs["attention_mask"], labels=inputs["labels"]).loss

    return with_images(parts, kind=Own)


@faulty("placeholders_are_trained")
def image_tokens_among_the_labels(parts):
    return with_images(parts, trains_images=True)


@sound
def images_through_a_stock_processor(parts):
    return with_images(parts, gradient_accumulation_steps=2)


def in_hfpads_trainer(parts, family, policy=None):
    media = pytest.importorskip("tests.media.tiny")
    model, arguments = media.tiny_model(family).to(parts.dtype), parts.arguments(gradient_accumulation_steps=2)
    return hfpad.Trainer(model, arguments, None, media.prepared(family), processing_class=media.proc(family, policy))


@sound
def tiled_images_in_hfpads_trainer(parts):
    return in_hfpads_trainer(parts, "idefics3")


@sound
def images_without_padding(parts):
    return in_hfpads_trainer(parts, "qwen2_vl", Policy(padding=Padding("free")))


@slow
@sound
def images_that_attend_both_ways(parts):
    return in_hfpads_trainer(parts, "gemma3")


@slow
@sound
def clips_in_hfpads_trainer(parts):
    return in_hfpads_trainer(parts, "qwen2_audio")


# Pairs


def long_pairs():
    start = "It is like this, and always has been, as far as I know:"
    return {
        "prompt": ["Why?"] * 4,
        "chosen": [f" {start}{each}" for each in REPLIES[:4]],
        "rejected": [f" {start} No"] * 4,
    }


@faulty("pair_is_identical", "stop_token_not_trained")
def preferences_cut_before_they_differ(parts):
    return other_trainer(parts, "DPO", long_pairs(), max_length=12)


@slow
@faulty("pair_is_identical")
def rejected_column_copied_from_chosen(parts):
    model = parts.model("llama", "ForSequenceClassification", num_labels=1)
    return parts.trl("Reward", {**PREFERENCES, "rejected": PREFERENCES["chosen"]}, model=model)


@slow
@sound
def preferences_that_fit(parts):
    return other_trainer(parts, "DPO", long_pairs(), max_length=64)


# Trainers that make batches of their own


def other_trainer(parts, name, rows=None, *, wrap=lambda kind: kind, model=None, **settings):
    """TRL's, on a small vocabulary."""
    pytest.importorskip("trl", "1")
    others = importlib.import_module("tests.training.test_other_trainers")
    folder, settings = Path(tempfile.mkdtemp()), {"bf16": parts.dtype == torch.bfloat16, **settings}
    if name == "DPO":
        arguments = others.arguments(folder, others.trl.DPOConfig, **{**others.PLAIN, **settings})
        models = others.decoder().to(parts.dtype), others.decoder(1).to(parts.dtype)
        tokenizer, rows = copy.deepcopy(others.small_tokenizer()), datasets.Dataset.from_dict(rows)
        return others.trl.DPOTrainer(*models, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer = others.trl_trainer(name, folder, wrap, settings, **({"model": model} if model else {}))
    trainer.train_dataset = datasets.Dataset.from_dict(rows) if rows else trainer.train_dataset
    return trainer


def grpo(parts, name="GRPO", **settings):
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    sizes |= {"num_generations": 2} if name != "Distillation" else {}
    return other_trainer(parts, name, {"prompt": QUESTIONS}, **{**sizes, **settings})


@sound
def grpo_as_it_comes(parts):
    return grpo(parts)


@slow
@sound
def grpo_in_the_mixin(parts):
    return grpo(parts, wrap=lambda kind: type("Mixed", (hfpad.TrainerMixin, kind), {}), loss_type="grpo")


@faulty("loss_depends_on_accumulation")
def grpo_with_a_mean_by_micro_batch(parts):
    return grpo(parts, loss_type="bnpo")


@slow
@faulty("padding_changes_output")
def grpo_on_learned_positions(parts):
    """It pads the prompts on the left, and gives no position ids."""
    return grpo(parts, model=parts.tiny("gpt2", "ForCausalLM", vocab_size=320, bos_token_id=1, eos_token_id=2), beta=0)


@slow
@faulty("no_targets")
def grpo_that_masks_every_completion(parts):
    return grpo(parts, mask_truncated_completions=True, generation_kwargs={"min_new_tokens": 8})


@slow
@sound
def rloo(parts):
    return grpo(parts, "RLOO")


@slow
@sound
def distillation(parts):
    return grpo(parts, "Distillation")


@sound
def orpo(parts):
    return other_trainer(parts, "ORPO", gradient_accumulation_steps=1)


@slow
@faulty("loss_depends_on_accumulation")
def orpo_under_accumulation(parts):
    return other_trainer(parts, "ORPO")


@slow
@sound
def cpo(parts):
    return other_trainer(parts, "CPO", gradient_accumulation_steps=1)


@slow
@sound
def kto(parts):
    return other_trainer(parts, "KTO", gradient_accumulation_steps=1)


@slow
@sound
def gkd(parts):
    return other_trainer(parts, "GKD", lmbda=0.5)


# Labels that are not the text, and losses that are made by hand


@faulty("labels_are_not_the_text")
def prompt_hidden_by_zeros(parts):
    return language_model(
        parts, "llama", labels=lambda ids: [*(0 if n < 4 else each for n, each in enumerate(ids[:-1])), ids[-1]]
    )


@faulty("labels_are_not_the_text")
def labels_of_the_reply_alone(parts):
    return language_model(parts, "llama", labels=lambda ids: [*ids[2:], -100, -100])


@slow
@sound
def noise_in_the_inputs(parts):
    trainer = language_model(parts, "llama")
    trainer.train_dataset = [
        {**row, "input_ids": [500 if n % 4 == 1 else each for n, each in enumerate(row["input_ids"][:-1])] + [2]}
        for row in trainer.train_dataset
    ]
    return trainer


@faulty("loss_is_detached")
def loss_made_anew_from_its_value(parts):
    def loss(logits, labels, *_):
        return torch.tensor(cross_entropy(logits, labels).item(), requires_grad=True)

    return classifier(parts, kind=own_loss(loss))


@faulty("loss_is_detached")
def frozen_model(parts):
    return language_model(parts, "llama", model=parts.model("llama").requires_grad_(False))


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels=None, **unused):
        return self.model(input_ids, attention_mask=attention_mask, labels=labels)


@sound
def wrapper_that_passes_on_only_what_it_names(parts):
    return language_model(parts, "llama", model=Wrapper(parts.model("llama")))


class AlwaysWithLoss(torch.nn.Module):
    def __init__(self, encoder, pools_padding):
        super().__init__()
        self.encoder, self.head = encoder, torch.nn.Linear(encoder.config.hidden_size, 2)
        self.pools_padding = pools_padding

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        logits = self.head(states.float().mean(1) if self.pools_padding else states[:, 0].float())
        return cross_entropy(logits, labels), logits


def always_with_loss(parts, pools_padding):
    tokenizer, model = parts.tokenizer("bert"), AlwaysWithLoss(parts.model("bert", ""), pools_padding)
    return parts.trainer(model, table(tokenizer, labels=[0, 1] * 4), tokenizer=tokenizer)


@sound
def own_model_that_needs_its_labels(parts):
    return always_with_loss(parts, pools_padding=False)


@faulty("padding_changes_output")
def own_model_that_needs_its_labels_and_pools_padding(parts):
    return always_with_loss(parts, pools_padding=True)


def sentence_transformer(parts, loss, steps):
    library = pytest.importorskip("sentence_transformers")
    losses = importlib.import_module("sentence_transformers.sentence_transformer.losses")
    with tempfile.TemporaryDirectory() as folder:
        parts.model("bert", "").save_pretrained(folder), parts.tokenizer("bert").save_pretrained(folder)
        model = library.SentenceTransformer(folder, device="cpu")
    rows = {"anchor": QUESTIONS, "positive": TEXTS, **({"score": [0.1, 0.9] * 4} if "Cosine" in loss else {})}
    arguments = parts.arguments(library.SentenceTransformerTrainingArguments, gradient_accumulation_steps=steps)
    rows = datasets.Dataset.from_dict(rows)
    model.model_card_data.widget = [{}]  # or it would choose examples for its card
    return library.SentenceTransformerTrainer(model, arguments, rows, loss=getattr(losses, loss)(model))


@sound
def in_batch_negatives(parts):
    return sentence_transformer(parts, "MultipleNegativesRankingLoss", 1)


@slow
@faulty("loss_depends_on_accumulation")
def in_batch_negatives_under_accumulation(parts):
    return sentence_transformer(parts, "MultipleNegativesRankingLoss", 2)


@slow
@faulty("loss_depends_on_accumulation")
def cached_negatives_under_accumulation(parts):
    return sentence_transformer(parts, "CachedMultipleNegativesRankingLoss", 2)


@slow
@sound
def similarity_scores_under_accumulation(parts):
    return sentence_transformer(parts, "CosineSimilarityLoss", 2)
