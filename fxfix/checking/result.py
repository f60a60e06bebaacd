"""The classes that a check report pickled by 0.1.0 names."""

from fxfix.tools.check.result import CheckReport, Outcome, Refusal

__all__ = ["CheckReport", "Outcome", "Refusal"]
