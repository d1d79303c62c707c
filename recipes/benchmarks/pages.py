"""Images, with SmolVLM-256M-Instruct on questions about pages of text: `prepare`, and a step of training.

python recipes/benchmarks/pages.py prepare | step
python recipes/benchmarks/pages.py write FOLDER    (the 32 chats, as data for recipes/images.py)
"""

from __future__ import annotations

import copy
import json
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import datasets
import torch
import transformers
from harness import data_file, race, table
from PIL import Image, ImageDraw, ImageFont

import hfpad

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEP_SIZE = {"longest_edge": 512}  # One tile. At the default of 2,048, stock code takes minutes for a step on a CPU.
BATCH_SIZE = 8  # The activations of all 32 chats at once would not fit in memory.


def paragraphs() -> list[dict]:
    articles = json.loads(data_file("xquad.en.json").read_text("utf-8"))["data"]
    return [paragraph for article in articles for paragraph in article["paragraphs"]]


def chats_about(paragraph: dict, path: Path, questions: int, columns: int = 60) -> list[dict]:
    """Draw a page that is as large as its text, and make a chat of each of its first questions."""
    font, text = ImageFont.load_default(16), textwrap.fill(paragraph["context"], columns)
    *_, width, height = ImageDraw.Draw(Image.new("RGB", (1, 1))).multiline_textbbox((16, 16), text, font)
    page = Image.new("RGB", (int(width) + 16, int(height) + 16), "white")
    ImageDraw.Draw(page).multiline_text((16, 16), text, "black", font)
    page.save(path)

    def messages(asked: dict) -> list[dict]:
        return [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked["question"]}]},
            {"role": "assistant", "content": [{"type": "text", "text": asked["answers"][0]["text"]}]},
        ]

    return [{"messages": messages(asked), "images": [str(path)]} for asked in paragraph["qas"][:questions]]


def page_questions(folder: Path) -> list[dict]:
    return [chat for n, each in enumerate(paragraphs()[:8]) for chat in chats_about(each, folder / f"{n}.png", 4)]


def stock_batch(processor: transformers.ProcessorMixin, chats: list[dict]) -> transformers.BatchFeature:
    texts = [processor.apply_chat_template(chat["messages"]) for chat in chats]
    images = [[Image.open(path) for path in chat["images"]] for chat in chats]
    return processor(text=texts, images=images, padding=True, return_tensors="pt")


def prepare(folder: Path) -> None:
    texts, stock = paragraphs(), transformers.AutoProcessor.from_pretrained(NAME)
    drawn = (chats_about(texts[n % len(texts)], folder / f"{n}.png", 1, 50 + n // len(texts) * 9) for n in range(1000))
    chats = [chat for [chat] in drawn]
    data, proc, made, expected = datasets.Dataset.from_list(chats), hfpad.PolicyProcessor(stock), [], []

    def run_stock() -> None:
        for chat in chats:
            batch = stock_batch(stock, [chat])
            expected.append((batch["input_ids"][0].tolist(), sum(value.nbytes for value in batch.values())))

    theirs, ours = race(run_stock, lambda: made.append(proc.prepare(data, hfpad.tasks.Chat())), rounds=1)
    [rows], (ids, sizes) = made, zip(*expected, strict=True)
    assert rows["input_ids"][:] == list(ids)
    distinct = len({tuple(items[0]["size"]) for items in rows["media_items"]})
    table(
        ("`prepare` with images", "the processor", "hfpad", "its tensors", "hfpad's rows", "times as fast"),
        (
            f"1,000 pages of {distinct} sizes",
            f"{theirs:.0f} s",
            f"{ours:.1f} s",
            f"{sum(sizes) / 1e9:.0f} GB",
            f"{rows.data.nbytes / 1e6:.0f} MB",
            f"{theirs / ours:.0f}",
        ),
    )


class Watch(transformers.TrainerCallback):
    """The time from the start of an epoch of one step to that step's gradient, and the gradient."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_pre_optimizer_step(self, *_: object, model: torch.nn.Module, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.started)
        self.gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])


def step(folder: Path) -> None:
    stock, chats = transformers.AutoProcessor.from_pretrained(NAME, size=STEP_SIZE), page_questions(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    proc = hfpad.PolicyProcessor(stock, hfpad.Policy(padding=hfpad.Padding("free")))
    rows = proc.prepare(datasets.Dataset.from_list(chats), hfpad.tasks.Chat())

    def collate(numbers: list[int]) -> dict:
        batch = stock_batch(stock, [chats[number] for number in numbers])
        labels = torch.full_like(batch["input_ids"], -100)
        labels[batch["attention_mask"] == 1] = torch.tensor([label for n in numbers for label in rows[n]["labels"]])
        return {**batch, "labels": labels}

    def trainer(kind: type, own: torch.nn.Module, size: int, **options: object) -> tuple[transformers.Trainer, Watch]:
        still = {"optim": "sgd", "learning_rate": 0, "max_grad_norm": 0, "num_train_epochs": 1, "use_cpu": True}
        quiet = {"report_to": "none", "save_strategy": "no", "remove_unused_columns": False}
        steps = {"per_device_train_batch_size": size, "gradient_accumulation_steps": len(chats) // size}
        args = transformers.TrainingArguments(folder / "run", disable_tqdm=True, **still, **quiet, **steps)
        made = kind(own, args, callbacks=[watch := Watch()], **options)
        made.remove_callback(transformers.PrinterCallback)
        return made, watch

    numbered = {"train_dataset": list(range(len(chats))), "data_collator": collate}
    padded, alone = (trainer(transformers.Trainer, model, size, **numbered) for size in (BATCH_SIZE, 1))
    flat = trainer(hfpad.Trainer, copy.deepcopy(model), BATCH_SIZE, train_dataset=rows, processing_class=proc)
    for each, _ in (flat, padded, alone, flat, padded):
        each.train()
    theirs, one_by_one, ours = (min(watch.seconds) for _, watch in (padded, alone, flat))
    error = (flat[1].gradient - alone[1].gradient).norm() / alone[1].gradient.norm()
    table(
        ("a step with images", "stock, padded", "stock, each alone", "hfpad", "gradient's error", "times as fast"),
        (
            f"{len(chats)} chats about {len({chat['images'][0] for chat in chats})} pages",
            *(f"{seconds:.1f} s" for seconds in (theirs, one_by_one, ours)),
            f"{error:.0e}",
            f"{theirs / ours:.1f}",
        ),
    )


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chats = [{**chat, "images": [Path(chat["images"][0]).name]} for chat in page_questions(folder)]
    (folder / "pages.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats), "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"prepare": prepare, "step": step, "write": write}[sys.argv[1]](Path(*sys.argv[2:] or [temporary]))
