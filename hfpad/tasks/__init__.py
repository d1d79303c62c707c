"""Tasks: which columns to read, and how to label the rows made from them."""

from hfpad.schema import Column, Schema
from hfpad.tasks.base import Rows, Task
from hfpad.tasks.causal_lm import CausalLM
from hfpad.tasks.chat import Chat
from hfpad.tasks.classification import Classification
from hfpad.tasks.completion import Completion
from hfpad.tasks.custom import Custom
from hfpad.tasks.masked_lm import MaskedLM
from hfpad.tasks.multiple_choice import MultipleChoice
from hfpad.tasks.question_answering import QuestionAnswering
from hfpad.tasks.seq2seq import Seq2Seq
from hfpad.tasks.spans import Spans
from hfpad.tasks.token_classification import TokenClassification

__all__ = [
    "CausalLM",
    "Chat",
    "Classification",
    "Column",
    "Completion",
    "Custom",
    "MaskedLM",
    "MultipleChoice",
    "QuestionAnswering",
    "Rows",
    "Schema",
    "Seq2Seq",
    "Spans",
    "Task",
    "TokenClassification",
]
