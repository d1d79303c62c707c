"""The question-answering pipeline on XQuAD: how right it is, and how fast against a loop over the same windows.

python recipes/benchmarks/answer.py [speed] [accuracy]
"""

from __future__ import annotations

import sys
import time
from itertools import groupby

import datasets
import torch
from harness import data_file, race, table

import hfpad

# transformers 5.2.0's pipeline, with the same model and the official scorer
REMOVED = {"own paragraph": (69.50, 81.05), "whole article": (63.76, 74.07)}


def workloads() -> dict[str, list[dict]]:
    questions = hfpad.read_squad(data_file("xquad.en.json")).to_list()
    in_articles = []
    for _, group in groupby(questions, key=lambda question: question["title"]):
        members = list(group)
        article = "\n\n".join(dict.fromkeys(question["context"] for question in members))
        in_articles += [{**question, "context": article} for question in members]
    return {"own paragraph": questions, "whole article": in_articles[::4]}


def accuracy(qa) -> None:
    rows = []
    for name, questions in workloads().items():
        exact, f1 = hfpad.squad_metrics(qa(questions), questions).values()
        old_exact, old_f1 = REMOVED[name]
        scores = (f"EM {old_exact:.2f}, F1 {old_f1:.2f}", f"EM {exact:.2f}, F1 {f1:.2f}")
        rows.append((name, f"{len(questions):,}", *scores))
    table(("context", "questions", "removed pipeline", "hfpad"), *rows)


def speed_of(qa, questions: list[dict]) -> tuple[int, float, float, float]:
    """The windows, the seconds of a bare loop and of the pipeline, and the pipeline's share outside the model."""
    tok = hfpad.PolicyTokenizer(qa.tokenizer, hfpad.Policy.for_qa(), model=qa.model)
    prepared = tok.prepare(datasets.Dataset.from_list(questions), hfpad.tasks.QuestionAnswering())
    windows = [torch.tensor([ids]) for ids in prepared["input_ids"]]
    outside = []

    @torch.no_grad()
    def loop() -> None:
        for window in windows:
            qa.model(window)

    def pipeline() -> None:
        marks = []
        before = qa.model.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
        after = qa.model.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
        with before, after:
            [seconds] = race(lambda: qa(questions), rounds=1)
        outside.append(1 - sum(marks) / seconds)

    return len(windows), *race(loop, pipeline, rounds=7), max(outside)


def speed(qa) -> None:
    rows = []
    for (name, questions), step in zip(workloads().items(), (24, 50), strict=True):
        windows, loop, pipeline, outside = speed_of(qa, questions[::step])
        rows.append((name, windows, f"{loop:.1f} s", f"{pipeline:.1f} s", f"{loop / pipeline:.2f}", f"{outside:.1%}"))
    table(("answering", "windows", "loop", "hfpad", "times as fast", "outside the model"), *rows)


if __name__ == "__main__":
    reader = hfpad.pipeline("question-answering", progress=False, device="cpu")
    for part in (speed, accuracy):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part(reader)
