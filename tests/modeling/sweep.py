"""Try every family of models in transformers, batched by hfpad and alone in stock code, and write docs/models.md.

    python -m tests.modeling.sweep [FAMILY ...]

With families named it only prints them. It exits with 1 if an answer differs, a warning is a false alarm,
or hfpad fails with an error that is not its own.
"""

import contextlib
import io
import re
import sys
import warnings
from collections import Counter, defaultdict
from unittest import mock

import torch
import transformers

import hfpad
from tests.modeling.families import HEADS, START, TEXTS, build, word_tokenizer
from tests.support import ROOT

PAGE = ROOT / "docs" / "models.md"
MODES = ("right", "left", "generation", "padding-free")
FAULTS = ("DIFFERENT", "FALSE ALARM", "CRASH")
TOLERANCE = 1e-3
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "num_beams": 1}
_SHORT_NAMES = dict(zip(HEADS, ("causal LM", "seq2seq", "masked LM", "classifier", "tagger", "QA"), strict=True))


class Subject:
    """A family with one head, and what it makes of each text alone."""

    def __init__(self, kind, head, **settings):
        self.head, self.model = head, build(kind, head, **settings)
        # Speech models that have only a decoder are listed as Seq2SeqLM too. A decoder's prompt does not end in EOS.
        self._takes_targets = head == "Seq2SeqLM" and self.model.config.is_encoder_decoder
        self.tokenizer = word_tokenizer(closes=self._takes_targets or head not in HEADS[:2])
        self.alone = [self._logits(self.tokenizer([text], return_tensors="pt"))[0] for text in TEXTS]
        if not all(logits.isfinite().any() for logits in self.alone):
            raise ValueError("It gives no numbers.")

    def outcome(self, mode):
        """`"exact"`, `"refused"`, one of `FAULTS`, or None if stock code cannot do this either."""
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always", hfpad.HfpadWarning)
            warnings.filterwarnings("ignore", ".* reached max_new_tokens=")
            try:
                error = self._generation_error() if mode == "generation" else self._batch_error(mode)
            except hfpad.HfpadError:
                return "refused"
            except Exception as failure:
                print(repr(failure), file=sys.stderr)
                return "CRASH"
        if error is None:
            return None
        if error > TOLERANCE:
            return "DIFFERENT"
        return "FALSE ALARM" if any(warning.category is hfpad.HfpadWarning for warning in heard) else "exact"

    @torch.no_grad()
    def _logits(self, batch):
        """For each text, the logits of its own tokens."""
        if self._takes_targets:
            batch = {**batch, "decoder_input_ids": torch.tensor([[START, 50, 60]]).repeat(len(batch["input_ids"]), 1)}
        output = self.model(**batch)
        logits = output.logits if "logits" in output else torch.dstack([output.start_logits, output.end_logits])
        if self._takes_targets or logits.ndim == 2:
            return list(logits)
        if "cu_seq_lens_q" in batch:
            return list(logits[0].tensor_split(batch["cu_seq_lens_q"][1:-1].tolist()))
        return [row[mask.nonzero()[:, 0]] for row, mask in zip(logits, batch["attention_mask"], strict=True)]

    def _batch_error(self, mode):
        padding = hfpad.Padding("free") if mode == "padding-free" else hfpad.Padding(side=mode)
        tok = hfpad.PolicyTokenizer(self.tokenizer, hfpad.Policy(padding=padding))
        tok.configure(self.model)
        if mode != "padding-free":
            return max(map(distance, self._logits(tok(TEXTS)), self.alone))
        hfpad.padding_free(self.model)
        try:
            rows = [{"input_ids": ids} for ids in self.tokenizer(TEXTS)["input_ids"]]
            batch = hfpad.Collator(tok)(rows) if self.model.can_generate() and "LM" in self.head else tok(TEXTS)
            return max(map(distance, self._logits(batch), self.alone))
        finally:
            hfpad.padding_free(self.model, enabled=False)

    def _generation_error(self):
        """The logits behind the text are compared, since they show a fault that leaves the best token the best.

        With `generate` patched, all prompts go through it in padded batches. `sweep_generation` has hfpad's own loop.
        """
        stock_generate, logits = self.model.generate, {}

        def generate(**inputs):
            output = stock_generate(**{**inputs, "output_logits": True, "return_dict_in_generate": True})
            for ids, mask, steps in zip(
                inputs["input_ids"], inputs["attention_mask"], torch.stack(output.logits, 1), strict=True
            ):
                logits[tuple(ids[mask == 1].tolist())] = steps
            return output if inputs.get("return_dict_in_generate") else output.sequences

        try:
            for text in TEXTS:
                generate(**self.tokenizer([text], return_tensors="pt"), **GREEDY)
        except Exception:
            return None
        alone = dict(logits)
        logits.clear()
        with mock.patch.object(self.model, "generate", generate):
            hfpad.generate(self.model, self.tokenizer, TEXTS, progress=False, **GREEDY)
        return max(distance(logits[prompt], expected) for prompt, expected in alone.items())


def distance(actual, expected):
    counted = expected > -1e4  # Some heads mask a logit with a huge negative number.
    if not counted.any():
        return float((actual > -1e4).any())
    error = torch.dist(actual[counted], expected[counted]) / expected[counted].norm()
    return float(error.nan_to_num(1.0))


def outcomes_of(kind):
    """For each mode, each head's outcome. It is empty if no head of the family can be built and run on text."""
    found = defaultdict(dict)
    for head in HEADS:
        if kind not in families(head):
            continue
        try:
            subject = Subject(kind, head)
        except Exception:
            continue
        for mode in MODES:
            if (mode != "generation" or head in HEADS[:2]) and (outcome := subject.outcome(mode)):
                found[mode][head] = outcome
    return found


def families(head):
    return getattr(transformers, f"AutoModelFor{head}")._model_mapping._model_mapping


def cell(by_head):
    """`exact; refused (classifier)`: the commonest outcome, and the heads that have another."""
    ranked = [outcome for outcome, _ in Counter(by_head.values()).most_common()]
    heads = {outcome: [_SHORT_NAMES[head] for head in by_head if by_head[head] == outcome] for outcome in ranked}
    return "; ".join([*ranked[:1], *(f"{outcome} ({', '.join(heads[outcome])})" for outcome in ranked[1:])])


def main(*named):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    lines, unbuilt, totals = [], [], Counter()
    for kind in named or sorted({kind for head in HEADS for kind in families(head)}):
        with contextlib.redirect_stdout(io.StringIO()):  # Some models print.
            found = outcomes_of(kind)
        if not found:
            unbuilt.append(f"`{kind}`")
            continue
        totals.update(outcome for by_head in found.values() for outcome in by_head.values())
        lines.append(f"| `{kind}` | {' | '.join(cell(found[mode]) for mode in MODES)} |")
        print(lines[-1], flush=True)

    counts = ", ".join(f"{number:,} {outcome}" for outcome, number in totals.most_common())
    summary = f"With transformers {transformers.__version__}: {len(lines)} families; over their heads, {counts}."
    print(summary)
    if not named:
        table = "\n".join([f"| family | {' | '.join(MODES)} |", "|---" * (len(MODES) + 1) + "|", *lines])
        untried = f"Not tried, since the sweep cannot build a tiny one that runs on text alone: {', '.join(unbuilt)}."
        block = f"<!-- sweep -->\n\n{summary}\n\n{table}\n\n{untried}\n\n<!-- end -->"
        page = re.sub(r"<!-- sweep -->.*<!-- end -->", lambda _: block, PAGE.read_text("utf-8"), flags=re.DOTALL)
        PAGE.write_text(page, "utf-8")
    return any(totals[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
