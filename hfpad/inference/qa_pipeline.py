"""The question-answering pipeline that transformers removed, with the same calls and better answers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from hfpad import _compat
from hfpad.arrays.ragged import Ragged
from hfpad.encoding.holder import setup_of
from hfpad.errors import HfpadError, RowError, check_int, cite, count, loading, suggest, warn
from hfpad.inference.answers import Candidates, Decoder, Scored
from hfpad.inference.questions import Question, questions_of
from hfpad.inference.runner import Runner, numbered_by, require_output, setup_for
from hfpad.inference.trained_policy import Trained, chooses_cuts
from hfpad.policies import Policy
from hfpad.tasks.base import Rows
from hfpad.tasks.examples import Examples
from hfpad.tasks.question_answering import QuestionAnswering
from hfpad.tokenizer import as_hfpad_tokenizer
from hfpad.tokenizer_base import read_beside

TASK = "question-answering"
DEFAULT_MODEL = "distilbert/distilbert-base-cased-distilled-squad"

_MAX_SEQ_LEN, _DOC_STRIDE, _MAX_QUESTION_LEN = 384, 128, 64
_WINDOW_OPTIONS = ("max_seq_len", "doc_stride", "max_question_len")
_RUN_OPTIONS = ("batch_size", "max_tokens", "progress")
_DECODER_OPTIONS = ("top_k", "max_answer_len", "handle_impossible_answer", "align_to_words")
_OPTIONS = (*_WINDOW_OPTIONS, *_RUN_OPTIONS, *_DECODER_OPTIONS)
_NEEDLESS_OPTIONS = ("padding", "num_workers")  # Any pipeline takes them, and they change no answer.


def pipeline(
    task: str = TASK, model: str | torch.nn.Module | None = None, *, tokenizer: Any = None, **kwargs: Any
) -> QuestionAnsweringPipeline:
    """Make a question-answering pipeline for contexts of any length.

        qa = hfpad.pipeline("question-answering")
        qa(question="When did it open?", context=text)  # {"score", "start", "end", "answer"}
        qa(question="When did it open?", documents=texts)  # the same, and "document"

    Args:
        model: A name, a folder or a model.
        tokenizer: A name, a transformers tokenizer or a `PolicyTokenizer`; by default the model's.
        **kwargs: For `transformers.pipeline`, such as `device`; and defaults for the options of a call.
    """
    if task != TASK:
        raise HfpadError(f"hfpad.pipeline makes only {TASK!r}. For {cite(task)}, use transformers.pipeline.")
    register_pipelines()
    if isinstance(model, torch.nn.Module) and tokenizer is None:
        tokenizer = getattr(model, "name_or_path", None)
        if not tokenizer:
            raise HfpadError("This model does not say where its tokenizer is. Pass tokenizer=.")
    named = tokenizer if isinstance(model, torch.nn.Module) else DEFAULT_MODEL if model is None else model
    is_loaded = isinstance(model, torch.nn.Module) and not isinstance(tokenizer, str)
    with contextlib.nullcontext() if is_loaded else loading("pipeline", named):
        if (
            isinstance(source := tokenizer or named, str) and source != DEFAULT_MODEL
        ):  # Fetch its policy, if it has one.
            read_beside(source, {**kwargs.get("model_kwargs", {}), **kwargs})
        return transformers.pipeline(task, model=model, tokenizer=tokenizer, **kwargs)


def register_pipelines() -> None:
    """Make `transformers.pipeline("question-answering")` give hfpad's pipeline."""
    options = {"pt_model": transformers.AutoModelForQuestionAnswering, "default": (DEFAULT_MODEL, "main")}
    _compat.register_removed_pipeline(TASK, QuestionAnsweringPipeline, type="text", **options)


class QuestionAnsweringPipeline(transformers.Pipeline):
    """Extractive question answering. docs/question-answering.md lists the options."""

    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _load_tokenizer = True

    def __init__(self, model: transformers.PreTrainedModel, tokenizer: Any, **kwargs: Any) -> None:
        self._tok, self._given = as_hfpad_tokenizer(tokenizer), tokenizer
        super().__init__(model=model, tokenizer=setup_of(self._tok, "pipeline").vocabulary.tokenizer, **kwargs)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], ...]:
        if unknown := options.keys() - {*_OPTIONS, *_NEEDLESS_OPTIONS}:
            raise HfpadError(f"The pipeline has no option {cite(min(unknown))}. {suggest(min(unknown), _OPTIONS)}")
        groups = (_WINDOW_OPTIONS, _RUN_OPTIONS, _DECODER_OPTIONS)
        return tuple({name: options[name] for name in group if options.get(name) is not None} for group in groups)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Answer questions: a result for one, a list for several, and an iterator for an iterator."""
        questions, is_one = questions_of(args, kwargs)
        defaults = _compat.pipeline_defaults(self)
        window, run, decoding = ({**d, **g} for d, g in zip(defaults, self._sanitize_parameters(**kwargs), strict=True))

        trained = Trained.of(self.model.config, self._given)
        longest_question = window.pop("max_question_len", trained.max_question_length or _MAX_QUESTION_LEN)
        task = QuestionAnswering(max_question_length=longest_question)
        setup = setup_for(self.model, self._tok, partial(_policy, trained, **window))
        runner = Runner(self.model, setup, run.get("batch_size"), run.get("max_tokens"), run.get("progress", True))
        decoder = Decoder(**decoding)

        answers = self._answers(questions, task, runner, decoder)
        if not isinstance(questions, Sized):
            return answers
        results = list(answers)
        return results[0] if is_one else results

    def _answers(
        self, questions: Iterable[Question], task: QuestionAnswering, runner: Runner, decoder: Decoder
    ) -> Iterator[Any]:
        blank = documents = 0
        unread: set[str] = set()

        def work(block: list[Question]) -> list[Any]:
            nonlocal blank, documents
            Examples({"question": [each.text for each in block]}).texts("question", may_be_blank=False)
            for row, each in enumerate(block):
                if misplaced := each.other_keys.intersection(_OPTIONS):
                    raise RowError(
                        [row], "is an option of the call, not of one question. Pass it there.", min(misplaced)
                    )
                unread.update(each.other_keys)
            pairs = [(row, number) for row, each in enumerate(block) for number in each.to_read()]
            given = sum(len(each.contexts) for each in block)
            blank, documents = blank + given - len(pairs), documents + given
            found = [[Candidates("")] * len(each.contexts) for each in block]
            if pairs:
                texts, contexts = [block[row].text for row, _ in pairs], [block[row].contexts[n] for row, n in pairs]
                owners = np.array([row for row, _ in pairs])
                with numbered_by(owners):
                    rows = self.preprocess(texts, contexts, task, runner)
                logits = self._forward(replace(rows, source=owners[rows.source]), runner)
                with numbered_by(owners):
                    each_pair = decoder.candidates(Scored.of(rows.source, rows.columns, logits), contexts)
                    for (row, number), candidates in zip(pairs, each_pair, strict=True):
                        found[row][number] = candidates
            return [self.postprocess(*each, decoder) for each in zip(block, found, strict=True)]

        remedy = f"To keep more of the questions, raise max_question_len (now {task.max_question_length})."
        try:
            yield from runner.map(work, questions, Question.size, remedy)
        finally:
            if blank:
                warn(f"{count(blank, 'blank document')} of {documents:,} skipped. The others keep their numbers.")
            if unread:
                warn(f"Keys left out: {cite(sorted(unread))}. The model reads only a question and its context.")

    def preprocess(self, questions: list[Any], contexts: list[Any], task: QuestionAnswering, runner: Runner) -> Rows:
        return task.rows(Examples({"question": questions, "context": contexts}), runner.encoder)

    def _forward(self, rows: Rows, runner: Runner) -> Ragged:
        def logits(output: Any) -> torch.Tensor:
            parts = [
                require_output(output, f"{end}_logits", "AutoModelForQuestionAnswering") for end in ("start", "end")
            ]
            return torch.stack(parts, -1)

        return runner.per_token(rows, logits)

    def postprocess(self, question: Question, found: list[Candidates], decoder: Decoder) -> Any:
        numbers, answers = decoder.ranked(found)
        if not question.has_documents:
            return answers[0] if len(answers) == 1 else answers
        answers = [{**answer, "document": number} for number, answer in zip(numbers, answers, strict=True)]
        return answers if decoder.top_k > 1 else answers[0]


def _policy(
    trained: Trained,
    asked: Policy,
    model_limit: int | None,
    max_seq_len: int | None = None,
    doc_stride: int | None = None,
) -> Policy:
    """The call's options, then the tokenizer's policy, then that of training, then the removed pipeline's defaults."""
    policy = trained.filled(asked, model_limit)
    if max_seq_len not in (None, policy.max_length) and not chooses_cuts(asked):  # Its stride was for its own length.
        policy = replace(policy, windows=None)
    if max_seq_len is None:
        max_seq_len = policy.max_length or min(model_limit or _MAX_SEQ_LEN, _MAX_SEQ_LEN)
    max_seq_len = check_int("max_seq_len", max_seq_len)
    if doc_stride is None:
        doc_stride = policy.windows.stride if policy.windows else min(max_seq_len // 2, _DOC_STRIDE)
    windowed = Policy.for_qa(max_seq_len, check_int("doc_stride", doc_stride, minimum=0))
    return replace(windowed, padding=policy.padding, pad_token=policy.pad_token, special_text=policy.special_text)
