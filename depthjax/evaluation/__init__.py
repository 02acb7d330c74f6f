"""Scores under named protocols, by one evaluator for training, the command line and saved predictions."""

from depthjax.evaluation.api import evaluate
from depthjax.evaluation.comparison import compare
from depthjax.evaluation.evaluator import score
from depthjax.evaluation.protocols import PROTOCOLS, Protocol
from depthjax.evaluation.results import Result

__all__ = ["PROTOCOLS", "Protocol", "Result", "compare", "evaluate", "score"]
