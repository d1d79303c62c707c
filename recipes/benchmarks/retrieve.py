"""Retrieval on long documents: answers across documents, tagging, embedding, reranking and chunking.

python recipes/benchmarks/retrieve.py [documents] [tags] [models] [chunks]
"""

from __future__ import annotations

import json
import sys
from functools import partial
from itertools import accumulate, groupby

import torch
import transformers
from harness import data_file, race, table, workloads

import hfpad

ENCODER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TAGGER = "dslim/bert-base-NER"


def lines(name: str) -> list[dict]:
    with data_file(name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def xquad_documents() -> list[dict]:
    """Every twelfth question, with the five paragraphs of its article."""
    questions = []
    for _, group in groupby(hfpad.read_squad(data_file("xquad.en.json")), key=lambda question: question["title"]):
        members = list(group)
        paragraphs = list(dict.fromkeys(question.pop("context") for question in members))
        questions += [{**question, "documents": paragraphs} for question in members]
    return questions[::12]


def documents() -> None:
    qa, questions = hfpad.pipeline("question-answering", progress=False, device="cpu"), xquad_documents()
    joined = [{"question": each["question"], "context": "\n\n".join(each["documents"])} for each in questions]
    rows = []
    for name, samples in {"joined into one `context`": joined, "as `documents`": questions}.items():
        exact, f1 = hfpad.squad_metrics(qa(samples), questions).values()
        rows.append((name, len(samples), f"{exact:.1f}", f"{f1:.1f}"))
    table(("five paragraphs", "questions", "EM", "F1"), *rows)


def uner_documents(split: str) -> list[tuple[str, set[tuple[str, int, int]]]]:
    """Each document's words joined by spaces, and its entities."""
    found = []
    for _, group in groupby(lines(f"uner_ewt_{split}.jsonl"), key=lambda sentence: sentence["doc_id"]):
        words, tags = zip(*(pair for each in group for pair in zip(each["tokens"], each["ner_tags"], strict=True)))  # noqa: B905
        entities = []
        for word, tag, start in zip(
            words, tags, accumulate((len(word) + 1 for word in words), initial=0), strict=False
        ):
            if tag != "O":
                entities.append((tag[2:], entities.pop()[1] if tag[0] == "I" else start, start + len(word)))
        found.append((" ".join(words), set(entities)))
    return found


def entity_f1(results: list[list[dict]], right: list[set[tuple[str, int, int]]]) -> float:
    """An entity counts if its kind and both ends are right. UNER has no MISC, so those are left out."""
    found = [{(e["entity_group"], e["start"], e["end"]) for e in own if e["entity_group"] != "MISC"} for own in results]
    hits = sum(len(own & gold) for own, gold in zip(found, right, strict=True))
    return 200 * hits / (sum(map(len, found)) + sum(map(len, right)))


def tags() -> None:
    stock = transformers.pipeline("ner", TAGGER, aggregation_strategy="first", stride=128, device="cpu")
    tok, rows = hfpad.PolicyTokenizer.from_pretrained(TAGGER), []
    for split in ("dev", "test"):
        long = [each for each in uner_documents(split) if len(stock.tokenizer(each[0])["input_ids"]) > 512]
        texts, right = map(list, zip(*long, strict=True))
        results = stock(texts), hfpad.tag(stock.model, tok, texts, progress=False)
        rows.append((split, len(texts), sum(map(len, right)), *(f"{entity_f1(each, right):.1f}" for each in results)))
    table(("UNER", "documents", "entities", "stock pipeline, F1", "hfpad, F1"), *rows)


def models() -> None:
    import sentence_transformers

    encoder = sentence_transformers.SentenceTransformer(ENCODER, device="cpu")
    paragraphs = workloads()["PEP paragraphs"][::20]
    embed = partial(hfpad.embed, encoder[0].auto_model, hfpad.PolicyTokenizer.from_pretrained(ENCODER), progress=False)
    embedding = race(lambda: encoder.encode(paragraphs), lambda: embed(paragraphs, normalize=True), rounds=2)

    cross, tok = (
        sentence_transformers.CrossEncoder(RERANKER, device="cpu"),
        hfpad.PolicyTokenizer.from_pretrained(RERANKER),
    )
    queries = ["How are type hints written?", "Why was this proposal rejected?", "What does the import system cache?"]
    fitting = [text for text in paragraphs if len(cross.tokenizer(text)["input_ids"]) < 490]
    sets = list(zip(queries, (fitting[start::10][:100] for start in range(len(queries))), strict=True))
    rerank = partial(hfpad.rerank, cross.model, tok, progress=False)
    ranking = race(lambda: [cross.rank(*each) for each in sets], lambda: [rerank(*each) for each in sets], rounds=3)

    times = {f"`embed`, {len(paragraphs):,} paragraphs": embedding, "`rerank`, 3 times 100 paragraphs": ranking}
    rows = [(name, f"{peer:.1f} s", f"{own:.1f} s", f"{peer / own:.2f}") for name, (peer, own) in times.items()]
    table(("retrieval", "sentence-transformers", "hfpad", "times as fast"), *rows)


def chunks() -> None:
    peps, rows = [pep["text"] for pep in lines("peps.jsonl")], []
    for name in (ENCODER, "FacebookAI/roberta-base"):
        stock, tok = transformers.AutoTokenizer.from_pretrained(name), hfpad.PolicyTokenizer.from_pretrained(name)
        chunk, part = partial(hfpad.chunk, tok, max_length=256), "\n\n".join(peps)[:400_000]
        runs = partial(stock, peps, return_offsets_mapping=True), partial(chunk, peps)
        tokenizing, chunking, small, large = race(*runs, partial(chunk, part), partial(chunk, part * 10), rounds=2)
        seconds = f"{tokenizing:.2f} s", f"{chunking:.2f} s", f"{chunking / tokenizing:.2f}"
        rows.append((name.split("/")[1], *seconds, f"{large / small:.1f}"))
    table(("tokenizer", "tokenizing with offsets", "`chunk`", "ratio", "ten times the text takes"), *rows)


if __name__ == "__main__":
    with torch.no_grad():
        for part in (documents, tags, models, chunks):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part()
