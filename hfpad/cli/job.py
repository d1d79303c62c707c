"""From a file, a config and some flags to a dataset, a tokenizer and a task."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from hfpad import tasks
from hfpad.arrays.arrow import is_list
from hfpad.cli.config import Config, task_from
from hfpad.cli.console import importing, say
from hfpad.cli.options import READING
from hfpad.errors import HfpadError, cite
from hfpad.files.column_names import find_column, name_key, text_column
from hfpad.files.sources import read_dataset
from hfpad.policies import Policy
from hfpad.tasks.base import Task
from hfpad.tasks.empty_windows import for_split_named
from hfpad.tasks.examples import Examples, list_columns
from hfpad.tasks.span_formats import read_spans

if TYPE_CHECKING:
    from hfpad.tokenizer import PolicyTokenizer

_SAMPLE_ROWS = 1000
_LABEL_FIELDS = ("label", "tags", "answers", "spans")
_SIGNS = (  # Tasks whose columns have names of their own, which settle the matter; and whether the first holds lists.
    (tasks.QuestionAnswering(answers="answers"), False),
    (tasks.QuestionAnswering(), False),
    (tasks.Completion(), False),
    (tasks.Chat(), True),
    (tasks.Chat("conversations"), True),
    (tasks.Chat("conversation"), True),
    (tasks.Chat("prompt", completion="completion"), True),
    (tasks.Chat("instruction", input="input", completion="output"), False),
    (tasks.Chat("instruction", completion="output"), False),
    (tasks.Chat("instruction", input="context", completion="response"), False),
    (tasks.Chat("instruction", completion="response"), False),
    (tasks.Chat("query", completion="response"), False),
    (tasks.TokenClassification(), True),
    (tasks.TokenClassification(tags=None), True),
)
_RATED_CHATS = (  # With a label, a conversation is there to be classified, as by a reward model.
    (tasks.Classification("messages"), True),
    (tasks.Classification("conversations"), True),
    (tasks.Classification("prompt", text_pair="completion"), True),
)


@dataclass(frozen=True)
class Job:
    """The config has the task and the columns as they are in the dataset."""

    dataset: datasets.Dataset
    tok: PolicyTokenizer
    task: Task
    config: Config

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Job:
        """From a command's parameters. A flag overrules the config."""
        config = Config() if flags["config"] is None else Config.from_file(flags["config"])
        name = flags["tokenizer"] or config.tokenizer
        if name is None:
            raise HfpadError("Name a tokenizer, with --tokenizer NAME or in the config.")
        given = task_from(flags["task"]) if flags["task"] else config.task
        if flags["max_length"] is not None:
            replace(config.policy or Policy(), max_length=flags["max_length"])  # which checks it
        dataset = read_dataset(flags["source"], **{key: flags[key] for key in READING if flags[key] is not None})
        task = _task(dataset, given, flags)
        kept = [find_column(dataset, column) for column in config.keep_columns]
        on_invalid = "skip" if flags.get("skip_invalid") else config.on_invalid
        config = replace(config, tokenizer=name, task=task, keep_columns=kept, on_invalid=on_invalid)
        task = for_split_named(task, flags["split"] or "")
        return cls(
            _with_numbers(dataset, task), _tokenizer(name, config.policy, task, flags["max_length"]), task, config
        )


@importing()
def _tokenizer(name: str, policy: Policy | None, task: Task, max_length: int | None) -> PolicyTokenizer:
    from hfpad.tokenizer import PolicyTokenizer  # This takes seconds, so all else is checked first.

    try:
        tok = PolicyTokenizer.from_pretrained(name, policy)
    except HfpadError:
        raise
    except (OSError, ValueError) as error:
        raise HfpadError(f"Cannot load the tokenizer {cite(name)}: {error}") from error
    if policy is None and not tok.policy.windows and (own := task.default_policy(max_length, tok.max_length)):
        return tok.with_policy(own)
    return tok if max_length is None else tok.with_policy(replace(tok.policy, max_length=max_length))


def _task(dataset: datasets.Dataset, given: Task | None, flags: Mapping[str, Any]) -> Task:
    """The task, with the flags' columns in place of its own, and each as the dataset spells it."""
    task: Any = given or _guess(dataset, flags["text"], flags["label"])
    if hasattr(task, "text_key") and flags["text"] and "data" in dataset.column_names:  # It may be a key in there.
        task, flags = replace(task, text=flags["text"]), {**flags, "text": None}
    task = task if flags["text"] else task.for_columns(list_columns(dataset))
    columns = {field: getattr(task, field) for field in task.column_fields}
    first, *others = columns
    if flags["text"] is None and columns[first] == "text" and "text" not in map(name_key, dataset.column_names):
        columns[first] = _obvious_text(dataset)
    labels = [field for field in others if field in _LABEL_FIELDS]
    for flag, fields in (("text", [first]), ("pair", others), ("label", labels)):
        if flags[flag] is not None:
            if not fields:
                raise HfpadError(f"The task {task.name} takes no --{flag}.")
            columns[fields[0]] = flags[flag]
    task = replace(task, **{field: column and find_column(dataset, column) for field, column in columns.items()})
    task = task.for_columns(list_columns(dataset))
    if given is None:
        unused = [column for column in dataset.column_names if column not in task.columns]
        also = f", and leaving out {cite(unused)}; see --task, --pair and --label" if unused else ""
        say(f"using {' and '.join(map(cite, task.columns))} for the task {task.name}{also}")
    return task


def _guess(dataset: datasets.Dataset, text: str | None, label: str | None) -> Task:
    if spans := _span_task(dataset, text, label):
        return spans
    if text is not None:
        kind = dataset.data[find_column(dataset, text)].type
        if not is_list(kind):
            return tasks.Classification(text)
        is_chat = pa.types.is_struct(kind.value_type) or isinstance(kind.value_type, pa.BaseExtensionType)
        if is_chat:
            return tasks.Chat(text) if label is None else tasks.Classification(text)
        return tasks.TokenClassification(text, tags=None)
    kinds = {name_key(field.name): field.type for field in dataset.data.schema}
    for task, reads_lists in _SIGNS if label is None else (*_RATED_CHATS, *_SIGNS):
        if set(task.columns) <= kinds.keys() and is_list(kinds[task.columns[0]]) == reads_lists:
            return task
    for name in kinds.keys() & {"messages", "conversations", "tokens"}:
        if str(dataset[0][find_column(dataset, name)]).startswith("["):
            raise HfpadError(f"Column {name!r} holds lists written as text. Save the file as JSON Lines or Parquet.")
    return tasks.Classification()


def _span_task(dataset: datasets.Dataset, text: str | None, label: str | None) -> Task | None:
    """`Spans`, if the column that it would read holds spans."""
    task: Any = tasks.Spans(text or "text", find_column(dataset, label) if label else "spans").for_columns(
        list_columns(dataset)
    )
    if task.spans not in dataset.column_names or list_columns(dataset).get(task.text) or "question" in dataset.features:
        return None
    cells = Examples.of(dataset.with_format("arrow", columns=[task.spans])[:_SAMPLE_ROWS], [task.spans])[task.spans]
    with contextlib.suppress(HfpadError):
        return task if any(read_spans(cell).spans for cell in cells) else None
    return None


def _obvious_text(dataset: datasets.Dataset) -> str:
    try:
        return text_column(dataset)
    except HfpadError as error:
        raise HfpadError(str(error).replace("Name one.", "Name one with --text.")) from None


def _with_numbers(dataset: datasets.Dataset, task: Any) -> datasets.Dataset:
    """A table's cells are text. Labels that are all plain numbers are class ids, or targets for regression."""
    column = getattr(task, "label", None)
    if column is None or getattr(task, "label_names", None) or dataset.features[column] != datasets.Value("string"):
        return dataset
    cells = pc.utf8_trim_whitespace(dataset.with_format("arrow", columns=[column])[:][column])
    values = set(cells.unique().to_pylist()) - {"", None}
    if values and all(re.fullmatch(r"0|[1-9][0-9]{0,5}", value) for value in values):
        kind, meaning = "int64", "class ids"
    elif "." in "".join(values) and all(
        re.fullmatch(r"-?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", value) for value in values
    ):
        kind, meaning = "float64", "targets for regression"
    else:
        return dataset
    say(f"reading the labels in {cite(column)} as {meaning}; to read them as names, give the task label_names")
    numbers = pc.if_else(pc.equal(cells, ""), None, cells).cast(kind).combine_chunks()
    return dataset.remove_columns(column).add_column(column, numbers)
