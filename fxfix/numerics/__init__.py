"""The one answer to "are these results equal".

`compare` runs two functions and judges one by the other. `evaluate` and `Judge` are its two halves.
"""

from fxfix.numerics.evaluation import Evaluation, evaluate
from fxfix.numerics.judge import Judge, Verdict
from fxfix.numerics.reference import Reference, assert_same, compare

__all__ = ["Evaluation", "Judge", "Reference", "Verdict", "assert_same", "compare", "evaluate"]
