"""Generation with SmolLM2-135M-Instruct, beside stock `generate` with left padding and stock `generate_batch`.

python recipes/benchmarks/generate.py [fewshot] [chat] [samples] [one]

To time another release of hfpad too, name the folder that holds its package in HFPAD_RELEASE.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice

import torch
import transformers
from harness import data_file, table

import hfpad

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"do_sample": True, "top_k": 50, "num_return_sequences": 8}
STOCK = ("generate", "generate_batch")
# With small pages and batches, `generate_batch` shares more of a prefix. By default it would zero 60% of the memory.
PAGING = {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 256}


@dataclass
class Workload:
    """The ways take turns for so many `rounds`, and the best time of each counts."""

    title: str
    prompts: list
    options: dict = field(default_factory=dict)
    rounds: int = 1


def lines(name: str) -> list[dict]:
    with data_file(name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def workloads() -> dict[str, Workload]:
    problems, greedy = lines("gsm8k_train_3000.jsonl"), {"max_new_tokens": 32, "do_sample": False}
    shots = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in problems[:3])
    prompts = [f"{shots}Question: {each['question']}\nAnswer:" for each in problems[3:35]]
    dialogues = lines("sgd_chat.jsonl")[:48]
    chats = [[next(turn for turn in each["messages"] if turn["role"] == "user")] for each in dialogues]
    return {
        "fewshot": Workload("32 few-shot prompts", prompts, greedy),
        "chat": Workload("48 chats", chats, {**greedy, "max_new_tokens": 128}),
        "samples": Workload("8 samples of 8 few-shot prompts", prompts[:8], greedy | SAMPLING),
        "one": Workload("one few-shot prompt", prompts[:1], greedy, rounds=6),
    }


def ways(model: transformers.PreTrainedModel) -> dict[str, Callable[[list, dict], list[str]]]:
    """Each goes from prompts to texts."""
    stock = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tok = hfpad.PolicyTokenizer(stock)

    def rendered(prompts: list) -> list[str]:
        is_chat = isinstance(prompts[0], list)
        return stock.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True) if is_chat else prompts

    def padded(prompts: list, options: dict) -> list[str]:
        batch = stock(rendered(prompts), padding=True, return_tensors="pt")
        output = model.generate(**batch, **options)
        return stock.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)

    def continuous(prompts: list, options: dict) -> list[str]:
        config = transformers.GenerationConfig(**{**model.generation_config.to_diff_dict(), **options})
        ids, paging = stock(rendered(prompts))["input_ids"], transformers.ContinuousBatchingConfig(**PAGING)
        outputs = model.generate_batch(ids, config, continuous_batching_config=paging, progress_bar=False)
        return stock.batch_decode([each.generated_tokens for each in outputs.values()], skip_special_tokens=True)

    def own(prompts: list, options: dict) -> list[str]:
        results = hfpad.generate(model, tok, prompts, progress=False, **options)
        return [text for each in results for text in ([each] if isinstance(each, str) else each)]

    return {"generate": padded, "generate_batch": continuous, "hfpad": own}


def timer() -> Callable[[str, str], dict]:
    """Times one way on one workload, after a call with two short prompts, in which hfpad tries the model."""
    model, sizes = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    runs, loads = ways(model), workloads()
    runs["hfpad"](["Good morning.", "Hello"], {"max_new_tokens": 2})

    def measure(name: str, way: str) -> dict:
        sizes.clear()
        torch.manual_seed(0)
        started = time.perf_counter()
        texts = runs[way](loads[name].prompts, loads[name].options)
        return {"seconds": time.perf_counter() - started, "tokens": sum(sizes), "texts": texts}

    return measure


@contextlib.contextmanager
def release_timer() -> Iterator[Callable[[str, str], dict]]:
    """A `timer` in a process that imports the other release, and waits there for its turns."""
    environment = os.environ | {"PYTHONPATH": os.environ["HFPAD_RELEASE"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes) as process:

        def measure(name: str, way: str) -> dict:
            print(name, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        process.stdout.readline()  # It has loaded the model.
        yield measure


def serve() -> None:
    measure = timer()
    print(flush=True)
    for line in sys.stdin:
        print(json.dumps(measure(line.strip(), "hfpad")), flush=True)


def row_of(name: str, workload: Workload, timers: dict[str, Callable[[str, str], dict]]) -> list[str]:
    orders = islice(cycle([[*timers], [*timers][::-1]]), workload.rounds)  # No way always runs after the same other.
    rounds = [{way: timers[way](name, way) for way in order} for order in orders]
    best = {way: min((each[way] for each in rounds), key=lambda found: found["seconds"]) for way in timers}
    own, stock = best["hfpad"], min(best[way]["seconds"] for way in STOCK)
    same = sum(a == b for a, b in zip(own["texts"], best["generate"]["texts"], strict=True))
    return [
        workload.title,
        *(f"{each['seconds']:.2f} s, {each['tokens']:,}" for each in best.values()),
        "" if workload.options["do_sample"] else f"{same} of {len(own['texts'])}",
        f"{stock / own['seconds']:.2f}",
    ]


def main(*named: str) -> None:
    with contextlib.ExitStack() as stack:
        timers = {"release": stack.enter_context(release_timer())} if "HFPAD_RELEASE" in os.environ else {}
        timers |= dict.fromkeys((*STOCK, "hfpad"), timer())
        rows = [row_of(name, each, timers) for name, each in workloads().items() if name in named or not named]
    headings = (f"`{way}`" if way in STOCK else way for way in timers)
    table(("generating", *headings, "same texts", "times as fast"), *rows)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main(*sys.argv[1:])
