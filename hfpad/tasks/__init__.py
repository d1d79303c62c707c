"""Tasks: which columns to read, and how to label the rows made from them."""

from hfpad.tasks.classification import Classification
from hfpad.tasks.question_answering import QuestionAnswering

__all__ = ["Classification", "QuestionAnswering"]
