"""From a Python function to a graph: a partial evaluator. Static Python is evaluated, and helpers are inlined."""

from evtc.frontend.binding import Binding
from evtc.frontend.parameters import parameter_names
from evtc.frontend.parse import Parsed, parse
from evtc.frontend.spec import TensorSpec
from evtc.frontend.tracing import trace
from evtc.frontend.wrappers import Traced, epilogue, function_key

__all__ = [
    "Binding",
    "Parsed",
    "TensorSpec",
    "Traced",
    "epilogue",
    "function_key",
    "parameter_names",
    "parse",
    "trace",
]
