"""The question-answering pipeline that transformers removed, with the same calls and better answers."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from hfpad.arrays.ragged import Ragged
from hfpad.encoding.texts import as_list
from hfpad.errors import HfpadError, RowError, check_int, show, suggest, warn
from hfpad.inference.answers import Decoder, Scored
from hfpad.inference.runner import Runner, require_output, setup_for
from hfpad.policies import Policy
from hfpad.tasks.base import Rows
from hfpad.tasks.examples import Examples
from hfpad.tasks.question_answering import QuestionAnswering
from hfpad.tokenizer import as_hfpad_tokenizer

TASK = "question-answering"
DEFAULT_MODEL = "distilbert/distilbert-base-cased-distilled-squad"

_MAX_SEQ_LEN, _DOC_STRIDE, _MAX_QUESTION_LEN = 384, 128, 64
_WINDOW_OPTIONS = ("max_seq_len", "doc_stride", "max_question_len")
_RUN_OPTIONS = ("batch_size", "max_tokens", "progress")
_DECODER_OPTIONS = ("top_k", "max_answer_len", "handle_impossible_answer", "align_to_words")
_NEEDLESS_OPTIONS = ("padding", "num_workers")

Question = tuple[Any, Any]


def pipeline(task: str = TASK, model: Any = None, *, tokenizer: Any = None, **kwargs: Any) -> QuestionAnsweringPipeline:
    """Make a question-answering pipeline for contexts of any length.

        qa = hfpad.pipeline("question-answering")
        qa(question="When did it open?", context=text)  # {"score", "start", "end", "answer"}

    Args:
        model: A name, a folder or a model.
        tokenizer: A name, a transformers tokenizer or a `PolicyTokenizer`; by default the model's.
        **kwargs: For `transformers.pipeline`, such as `device`; and defaults for the options of a call.
    """
    if task != TASK:
        raise HfpadError(f"hfpad.pipeline makes only {TASK!r}. For {show(task)}, use transformers.pipeline.")
    register_pipelines()
    if isinstance(model, torch.nn.Module) and tokenizer is None:
        tokenizer = getattr(model, "name_or_path", None)
        if not tokenizer:
            raise HfpadError("This model does not say where its tokenizer is. Pass tokenizer=.")
    return transformers.pipeline(task, model=model, tokenizer=tokenizer, **kwargs)


def register_pipelines() -> None:
    """Make `transformers.pipeline("question-answering")` give hfpad's pipeline."""
    pipelines = importlib.import_module("transformers.pipelines")
    # transformers refuses a removed task by its name, before it looks in the registry.
    getattr(pipelines, "REMOVED_TASKS", {}).pop(TASK, None)
    registry = pipelines.PIPELINE_REGISTRY
    if registry.supported_tasks.get(TASK, {}).get("impl") is not QuestionAnsweringPipeline:
        model_class, default = transformers.AutoModelForQuestionAnswering, (DEFAULT_MODEL, "main")
        registry.register_pipeline(TASK, QuestionAnsweringPipeline, pt_model=model_class, default=default, type="text")
        # With this mark, `save_pretrained` would copy this file into the checkpoint as custom code.
        del QuestionAnsweringPipeline._registered_impl


class QuestionAnsweringPipeline(transformers.Pipeline):
    """Extractive question answering. docs/question-answering.md lists the options."""

    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _load_tokenizer = True

    def __init__(self, model: Any, tokenizer: Any, **kwargs: Any) -> None:
        self._tok = as_hfpad_tokenizer(tokenizer)
        super().__init__(model=model, tokenizer=self._tok.tokenizer, **kwargs)
        self._forward_params.setdefault("batch_size", self._batch_size)

    @staticmethod
    def create_sample(question: Any, context: Any) -> Any:
        """Inputs for a call, from a question and a context or from lists of them."""
        samples = [{"question": q, "context": c} for q, c in _paired(question, context)]
        return samples[0] if isinstance(question, str) and isinstance(context, str) else samples

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], ...]:
        groups = (_WINDOW_OPTIONS, _RUN_OPTIONS, _DECODER_OPTIONS)
        known = [name for group in groups for name in group]
        for name in options.keys() - {*known, *_NEEDLESS_OPTIONS}:
            warn(f"The pipeline has no option {name!r}, and ignores it. {suggest(name, known)}")
        return tuple({name: options[name] for name in group if options.get(name) is not None} for group in groups)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Answer questions: a result for one, a list for several, and an iterator for an iterator."""
        questions, is_one = _questions(args, kwargs)
        defaults = (self._preprocess_params, self._forward_params, self._postprocess_params)
        window, run, decoding = ({**d, **g} for d, g in zip(defaults, self._sanitize_parameters(**kwargs), strict=True))

        task = QuestionAnswering(max_question_length=window.pop("max_question_len", _MAX_QUESTION_LEN))
        setup = setup_for(self.model, self._tok, partial(_policy, **window))
        runner = Runner(self.model, setup, run.get("batch_size"), run.get("max_tokens"), run.get("progress", True))
        decoder = Decoder(**decoding)

        def work(block: list[Question]) -> list[Any]:
            rows = self.preprocess(block, task, runner)
            return self.postprocess(self._forward(rows, runner), rows, block, decoder)

        def size(question: Question) -> int:
            return len(question[1]) if isinstance(question[1], str) else 0

        remedy = f"To keep more of the questions, raise max_question_len (now {task.max_question_length})."
        answers = runner.map(work, questions, size, remedy)
        if not isinstance(questions, Sized):
            return answers
        results = list(answers)
        return results[0] if is_one else results

    def preprocess(self, block: list[Question], task: QuestionAnswering, runner: Runner) -> Rows:
        questions, contexts = map(list, zip(*block, strict=True))
        return task.rows(Examples({"question": questions, "context": contexts}), runner.encoder)

    def _forward(self, rows: Rows, runner: Runner) -> Ragged:
        def logits(output: Any) -> torch.Tensor:
            parts = [
                require_output(output, f"{end}_logits", "AutoModelForQuestionAnswering") for end in ("start", "end")
            ]
            return torch.stack(parts, -1)

        return runner.per_token(rows, logits)

    def postprocess(self, logits: Ragged, rows: Rows, block: list[Question], decoder: Decoder) -> list[Any]:
        windows = Scored.of(rows.source, rows.columns, logits)
        found = decoder.decode(windows, [context for _, context in block])
        return [answers[0] if len(answers) == 1 else answers for answers in found]


def _policy(
    policy: Policy, model_limit: int | None, max_seq_len: int | None = None, doc_stride: int | None = None
) -> Policy:
    """The call's options, then the tokenizer's policy, then the removed pipeline's defaults."""
    if max_seq_len is None:
        max_seq_len = policy.max_length or min(model_limit or _MAX_SEQ_LEN, _MAX_SEQ_LEN)
    max_seq_len = check_int("max_seq_len", max_seq_len)
    if doc_stride is None:
        doc_stride = policy.windows.stride if policy.windows else min(max_seq_len // 2, _DOC_STRIDE)
    windowed = Policy.for_qa(max_seq_len, check_int("doc_stride", doc_stride, minimum=0))
    return replace(windowed, padding=policy.padding, pad_token=policy.pad_token, special_text=policy.special_text)


def _questions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Iterable[Question], bool]:
    """Take a call's inputs out of its arguments. Also says whether the result is bare rather than in a list."""
    named = [kwargs.pop(name) for name in ("question", "context") if name in kwargs]
    if len(args) + len(named) == 2 and (named or not _is_sample(args[0])):
        pairs = _paired(*args, *named)
        return pairs, len(pairs) == 1
    samples: Any = args[0] if len(args) == 1 and not _is_sample(args[0]) else args
    is_dataset = isinstance(samples, torch.utils.data.Dataset)
    if named or not args or isinstance(samples, str) or not (is_dataset or isinstance(samples, Iterable)):
        raise HfpadError("Pass question= and context=, or a dict with those keys, or a list or stream of such dicts.")
    if not isinstance(samples, Sized):
        return (_question(sample, row) for row, sample in enumerate(samples)), False
    return _SizedQuestions(samples), len(samples) == 1 and not is_dataset


class _SizedQuestions:
    """The questions of a list or a dataset, read as they are needed."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Question]:
        samples = self._samples
        items = samples if isinstance(samples, Iterable) else map(samples.__getitem__, range(len(samples)))
        return (_question(sample, row) for row, sample in enumerate(items))


def _is_sample(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "question_text")


def _question(sample: Any, row: int) -> Question:
    if hasattr(sample, "question_text"):  # transformers' SquadExample
        return sample.question_text, sample.context_text
    if not isinstance(sample, Mapping) or not {"question", "context"} <= sample.keys():
        raise RowError([row], f"is {show(sample)}, not a dict with 'question' and 'context'.")
    return sample["question"], sample["context"]


def _paired(question: Any, context: Any) -> list[Question]:
    questions, contexts = as_list(question, "question"), as_list(context, "context")
    if isinstance(context, str):
        contexts *= len(questions)
    elif isinstance(question, str):
        questions *= len(contexts)
    if len(questions) != len(contexts):
        raise HfpadError(
            f"There are {len(questions)} questions and {len(contexts)} contexts. "
            "Give a context for each question, or one string for all."
        )
    return list(zip(questions, contexts, strict=True))
