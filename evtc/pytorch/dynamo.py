"""A call under torch.compile. This is the only module that uses Dynamo's own classes.

The function is parsed at compile time by the usual frontend, but each thing that it reads is fetched through Dynamo. So
Dynamo guards it as it would in traced code, and the parse sees what the program has assigned so far: a lambda that was
made inside the compiled region, say, whose cells hold tensors that exist only in the graph.
A function that evtc refuses breaks the graph, and then raises as in eager. With `fullgraph=True`, Dynamo quotes it.
"""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from evtc.compiler.operands import overrides_functions
from evtc.errors import EvtcError
from evtc.frontend.binding import Read
from evtc.frontend.composer import Function
from evtc.frontend.kinds import own_members, package_of
from evtc.frontend.symbolic import SymbolicReader
from evtc.frontend.tracer import Tracer
from evtc.frontend.wrappers import from_source
from evtc.private import (
    AttrSource,
    BaseListVariable,
    FunctoolsPartialVariable,
    GetItemSource,
    GlobalSource,
    GuardBuilder,
    SymNodeVariable,
    TorchDynamoException,
    VariableTracker,
    comptime,
    function_source,
    install_guard,
    translator,
    unimplemented,
    variables,
)
from evtc.pytorch.arguments import Capture, call_op

Variable = Any  # a VariableTracker: what Dynamo has in a value's place
# A bound method is new on each read, and Dynamo has its own guard that no two tensors are one.
_NEVER_PINNED = (variables.UserMethodVariable, variables.TensorVariable)


def call(
    kind: str, settings: Any, operands: Sequence[Any], functions: Sequence[Function], out: Any, eager: Callable[[], Any]
) -> Any:
    slot: Any = kind, settings, operands, functions, out  # Dynamo may drop a variable that is not read again
    comptime(_trace)  # it leaves only the result in `slot`, or else breaks the graph
    return slot[0] if len(slot) == 1 else torch.compiler.disable(eager)()


def _trace(context: Any) -> None:
    frame = Frame(translator(context))
    kind, settings, operands, functions, out = frame.items(frame.tx.symbolic_locals["slot"])
    try:
        capture = _Capture(frame, functions)
        program = capture.describe(*map(frame.mirror, (kind, settings, operands, out)))
    except EvtcError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, TorchDynamoException):
            cause = cause.__cause__
        if cause is not None:  # Dynamo's own, which the frontend took for the function's
            raise cause from None
        _break_graph(str(error))
    lists = [[*frame.items(operands), *capture.tensors], capture.floats, capture.ints]
    texts = map(variables.ConstantVariable.create, (program, json.dumps(capture.numbers)))
    outputs = frame.run(call_op, *texts, *map(variables.ListVariable, lists), out)
    frame.tx.symbolic_locals["slot"] = variables.TupleVariable([frame.pack(capture.pack(frame.items(outputs)))])


def _break_graph(reason: str) -> Any:
    unimplemented(gb_type="evtc cannot compile this call", context="", explanation=reason, hints=[])


class Frame:
    """Goes between Dynamo's variables and Python objects, in the frame that it is tracing."""

    def __init__(self, tx: Any) -> None:
        self.tx = tx
        self._mirrors: dict[int, tuple[Variable, Any]] = {}  # by id of the variable

    def run(self, function: Any, *args: Variable) -> Variable:
        """Have Dynamo trace a call."""
        return variables.UserFunctionVariable(function).call_function(self.tx, list(args), {})

    def items(self, sequence: Variable) -> list[Variable]:
        return list(sequence.realize().items)

    def variable(self, value: Any) -> Variable:
        """For an object that is the same on every call. It gets a source, so that what is read from it is guarded."""
        if variables.ConstantVariable.is_literal(value):
            return variables.ConstantVariable.create(value)
        return VariableTracker.build(self.tx, value, GlobalSource(self.tx.output.install_global_by_id("__evtc", value)))

    def pack(self, result: Any) -> Variable:
        """The variable for nested containers of variables."""
        if isinstance(result, VariableTracker):
            return result
        if result is None:
            return self.variable(None)
        parts = variables.ListVariable(list(map(self.pack, result.values() if isinstance(result, dict) else result)))
        if isinstance(result, dict):
            keys = variables.ListVariable(list(map(self.variable, result)))
            return self.run(_make_dict, self.variable(type(result)), keys, parts)
        return self.run(_make_record if hasattr(result, "_fields") else _apply, self.variable(type(result)), parts)

    def mirror(self, variable: Variable) -> Any:
        """An object like the one that `variable` stands for, whose type, or value if it is a constant, is guarded."""
        variable = variable.realize()
        if id(variable) not in self._mirrors:
            self._mirrors[id(variable)] = variable, self._mirror(variable)
        return self._mirrors[id(variable)][1]

    def _mirror(self, variable: Variable) -> Any:
        mirror = self.mirror
        if isinstance(variable, variables.TensorVariable):
            if overrides_functions(variable.python_type()) or not issubclass(variable.python_type(), torch.Tensor):
                _break_graph(f"it is given a {variable.python_type().__name__}")
            return variable.as_proxy().node.meta["example_value"]
        if isinstance(variable, SymNodeVariable):
            return variable.sym_num
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._mirror_function(variable)
        if isinstance(variable, variables.UserMethodVariable):
            return MethodType(variable.get_function(), mirror(variable.self_args()[0]))
        if isinstance(variable, FunctoolsPartialVariable):
            keywords = {name: mirror(value) for name, value in variable.keywords.items()}
            return functools.partial(mirror(variable.func), *map(mirror, variable.args), **keywords)
        kind = variable.python_type()
        if issubclass(kind, tuple | list) and (isinstance(variable, BaseListVariable) or hasattr(kind, "_make")):
            parts = map(mirror, self.items(self.run(_apply, self.variable(list), variable)))
            return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
        if isinstance(variable, variables.ConstDictVariable) and issubclass(kind, dict) and not own_members(kind):
            return {mirror(key.vt): mirror(value) for key, value in variable.items.items()}
        if isinstance(variable, variables.UserDefinedObjectVariable):
            return self._mirror_object(variable)
        try:
            return variable.as_python_constant()
        except NotImplementedError:
            return _break_graph(f"the function reads a {kind.__name__} that exists only in the compiled region")

    def _mirror_function(self, variable: Variable) -> FunctionType:
        """Its cells hold None: their contents are fetched when they are read."""
        code = variable.get_code()
        cells = tuple(CellType(None) for _ in code.co_freevars)
        function = FunctionType(code, variable.f_globals, closure=cells)
        function.__defaults__ = None if variable.defaults is None else self.mirror(variable.defaults)
        function.__kwdefaults__ = None if variable.kwdefaults is None else self.mirror(variable.kwdefaults)
        return function

    def _mirror_object(self, variable: Variable) -> Any:
        """The real object, or a copy with the attributes that the program has given it so far."""
        assigned = self.tx.output.side_effects.store_attr_mutations.get(variable, ())
        new = [name for name in assigned if name not in getattr(variable.value, "__dict__", assigned)]
        if not new:
            return variable.value
        thing = copy.copy(variable.value)
        vars(thing).update(dict.fromkeys(new))
        return thing

    def step(self, read: Read, owner: Variable, real: Any) -> Variable:
        """Take one of a binding's steps from `owner`, which `real` mirrors."""
        kind, key = read.kind, read.key
        if kind in ("global", "builtin"):
            return self.run(FunctionType(_load_global.__code__.replace(co_names=(key,)), real.__globals__))
        if kind == "cell":
            return self._cell(owner, real, key)
        if kind == "attribute" and isinstance(real, FunctionType | MethodType | functools.partial):
            return self._part(owner, real, key)
        if kind == "apply":
            return self.run(_apply, self.variable(key), owner)
        return self.run(_STEPS[kind], owner, self.variable(key))

    def _cell(self, owner: Variable, function: FunctionType, index: int) -> Variable:
        effects = self.tx.output.side_effects
        if isinstance(owner, variables.NestedUserFunctionVariable):
            return effects.load_cell(self.items(owner.closure)[index])
        cell = (function.__closure__ or ())[index]
        if cell in effects:
            return effects.load_cell(effects[cell])
        source = GetItemSource(AttrSource(self._source(owner, function), "__closure__"), index)
        return VariableTracker.build(self.tx, cell.cell_contents, AttrSource(source, "cell_contents"))

    def _part(self, owner: Variable, real: Any, name: str) -> Variable:
        """An attribute of a function, a method or a partial. Dynamo does not trace all of these."""
        if isinstance(owner, variables.NestedUserFunctionVariable) and name in ("__defaults__", "__kwdefaults__"):
            return getattr(owner, name.strip("_"))
        if isinstance(owner, variables.UserMethodVariable) and name in ("__self__", "__func__"):
            return owner.self_args()[0] if name == "__self__" else self._function_of(owner)
        if isinstance(owner, variables.UserFunctionVariable) and name in ("__defaults__", "__kwdefaults__"):
            return VariableTracker.build(self.tx, getattr(real, name), AttrSource(self._source(owner, real), name))
        return self.run(_STEPS["attribute"], owner, self.variable(name))

    def _function_of(self, method: Variable) -> Variable:
        function, source = method.get_function(), function_source(method)
        return VariableTracker.build(self.tx, function, source) if source else self.variable(function)

    def _source(self, owner: Variable, real: Any) -> Any:
        return owner.source or self.variable(real).source


class _Reader(SymbolicReader):
    """Takes each step in Dynamo too, and gives the function what Dynamo found."""

    def __init__(self, frame: Frame, roots: dict[str, Variable], tracer: Tracer, names: set[str], left_open: bool):
        super().__init__(tracer, names, left_open)
        self.frame, self.roots = frame, roots
        self.variables: dict[int, Variable] = {}

    def record(self, kind: str, parent: int, key: Any, found: Any, label: str = "") -> int:
        read = Read(kind, parent, key)
        if read in self._reads or self._is_constant(read, found):
            return super().record(kind, parent, key, found, label)
        variable = self.roots[key] if kind == "call" else self.frame.step(read, self._at(parent), self._found[parent])
        index = super().record(kind, parent, key, self.frame.mirror(variable), label)
        self.variables[index] = variable.realize()
        return index

    def _is_constant(self, read: Read, found: Any) -> bool:
        """Dynamo has stand-ins of its own for libraries' functions, and takes those never to change."""
        owner = self._found[read.parent] if read.parent >= 0 else None
        is_library = isinstance(owner, ModuleType) and package_of(owner) in ("torch", "math", "numpy", "evtc")
        if (is_library or read.kind == "builtin") and (callable(found) or isinstance(found, ModuleType)):
            return True
        return read.kind == "constant" or read.key is from_source or found is torch.nn.Module.__call__

    def _at(self, read: int) -> Variable:
        if read not in self.variables:
            self.variables[read] = self.frame.variable(self._found[read]).realize()
        return self.variables[read]

    def guard(self, kind: str, read: int, expected: Any) -> None:
        """Mirroring a variable guards its type, and a constant's value. This adds the rest."""
        super().guard(kind, read, expected)
        if read not in self.variables:
            return
        if kind in ("length", "keys"):
            function = self.frame.variable(len if kind == "length" else tuple)
            self.frame.mirror(self.frame.run(_apply, function, self.variables[read]))
        elif kind in ("same", "equal", "distinct"):
            for variable in map(self._at, (read, expected) if kind == "distinct" else (read,)):
                is_value = kind == "equal" and not isinstance(variable, variables.UserDefinedObjectVariable)
                if variable.source and not is_value and not isinstance(variable, _NEVER_PINNED):
                    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))


class _Capture(Capture):
    def __init__(self, frame: Frame, functions: Variable) -> None:
        super().__init__(frame.mirror(functions))
        self.frame, self.roots = frame, [frame.items(each) for each in frame.items(functions)]

    def reader(self, index: int) -> Callable[..., SymbolicReader]:
        return functools.partial(
            _Reader, self.frame, dict(zip(("fn", "args", "kwargs"), self.roots[index], strict=True))
        )

    def argument(self, reader: Any, read: int) -> Variable:
        return reader.variables[read]


# These are for Dynamo to trace.

_STEPS = {
    "attribute": lambda owner, key: getattr(owner, key),
    "has": lambda owner, key: hasattr(owner, key),
    "item": lambda owner, key: owner[key],
    "slice": lambda owner, key: owner[slice(*key)],
}


def _load_global() -> Any:
    return torch  # a copy of this code reads another name, among another function's globals


def _apply(function: Any, argument: Any) -> Any:
    return function(argument)


def _make_dict(kind: Any, keys: Any, values: Any) -> Any:
    return kind(zip(keys, values, strict=True))


def _make_record(kind: Any, values: Any) -> Any:
    return kind(*values)
