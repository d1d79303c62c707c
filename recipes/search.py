"""From a folder of text files to an answer with its source: chunk, embed, rerank, answer.

python recipes/search.py notes/ "When does the last train leave?"
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import transformers

import hfpad


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds .txt, .md or .rst files in UTF-8")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--query-prompt", help="the name of one of the encoder's prompts, or a text such as 'query: '")
    parser.add_argument("--document-prompt", help="the same for the chunks")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--reader", default="distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--retrieve", type=int, default=20, help="how many chunks the reranker sees")
    parser.add_argument("--read", type=int, default=3, help="how many chunks the reader sees")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix in (".txt", ".md", ".rst") and path.is_file())
    texts = [path.read_text(encoding="utf-8") for path in paths]
    encoder = transformers.AutoModel.from_pretrained(args.encoder), hfpad.PolicyTokenizer.from_pretrained(args.encoder)
    reranker = (
        transformers.AutoModelForSequenceClassification.from_pretrained(args.reranker),
        hfpad.PolicyTokenizer.from_pretrained(args.reranker),
    )
    reader = hfpad.pipeline("question-answering", args.reader)

    # The index: a vector for each chunk.
    chunks = [{**chunk, "file": number} for number, own in enumerate(hfpad.chunk(encoder[1], texts)) for chunk in own]
    if not chunks:
        sys.exit(f"There is no text in {args.folder}.")
    index = hfpad.embed(*encoder, [chunk["text"] for chunk in chunks], prompt=args.document_prompt, normalize=True)

    for question in args.questions:
        similarity = index @ hfpad.embed(*encoder, question, prompt=args.query_prompt, normalize=True)
        near = [chunks[number] for number in similarity.argsort(descending=True)[: args.retrieve]]
        ranked = hfpad.rerank(*reranker, question, [chunk["text"] for chunk in near], top_k=args.read)
        best = [near[result["index"]] for result in ranked]
        answer = reader(question=question, documents=[chunk["text"] for chunk in best])

        source = best[answer["document"]]
        line = texts[source["file"]].count("\n", 0, source["start"] + answer["start"]) + 1
        found = {"answer": answer["answer"], "score": answer["score"], "file": str(paths[source["file"]]), "line": line}
        print(json.dumps({"question": question, **found}))


if __name__ == "__main__":
    main()
