"""For a function with no source to trust: Python runs its bytecode on symbolic values.

It runs with other globals and cells, in which every object but a symbol or a constant is a `Proxy` that hands each
use to the evaluator. So its calls meet the same ops, and its reads the same guards, as a function that is parsed.
Its errors name a line, but show no caret.
"""

import dis
import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import TYPE_CHECKING, Any

import torch

from evtc.errors import EpilogueError, EvtcError
from evtc.frontend.contexts import as_block
from evtc.frontend.expressions import Code
from evtc.frontend.kinds import BINARY, CONSTANTS, UNARY, is_record, own_members
from evtc.frontend.parameters import Parameters
from evtc.frontend.reader import members
from evtc.frontend.source import nested_code
from evtc.frontend.values import Number, Size, Value

if TYPE_CHECKING:
    from evtc.frontend.evaluator import Evaluator

Done = dict[int, Any]  # what containers have been converted to, by id
_UNCHANGED = (Value, Number, Size, int, float, complex, slice, BaseException, *CONSTANTS)
_SYMBOLS_OWN = frozenset({"alias", "is_run_time", "node", "settle", "sizes", "tracer", "value"})


class Native:
    def __init__(self, evaluator: "Evaluator", cleanup: ExitStack) -> None:
        self.evaluator, self._cleanup = evaluator, cleanup
        self._proxies: dict[int, Proxy] = {}  # one for each object, so that `is` still works
        self._is_watching = False
        self._codes: dict[int, CodeType] = {}
        self._raised: Exception | None = None

    def run(self, place: Code, parameters: Parameters, variables: dict[str, Any], cells: dict[str, Any]) -> Any:
        """Run `place.function`, given the values of its parameters and cells."""
        self._watch()
        code, scope = place.function.__code__, _Globals(self, place)
        self._codes[id(code)] = code
        if "__class__" in cells and parameters.positional:
            scope.super = cells["__class__"], variables[parameters.positional[0]]
        values = {name: self.shown(value) for name, value in cells.items()}
        closure = {name: CellType(values[name]) if name in values else CellType() for name in code.co_freevars}
        args = [*map(variables.get, parameters.positional), *variables.get(parameters.rest or "", ())]
        kwargs = {
            **{name: variables[name] for name in parameters.keyword_only},
            **variables.get(parameters.extra or "", {}),
        }
        result = self.call(FunctionType(code, scope, closure=tuple(closure.values())), args, kwargs)
        changed = [name for name in values if closure[name].cell_contents is not values[name]]
        if changed := changed or [name for name in scope if not name.startswith("__")]:
            raise self.evaluator.reader.side_effect(f"the variable {changed[0]!r}, which lives outside it")
        return result

    def owns(self, function: FunctionType) -> bool:
        """Whether `function` was defined by code that is run here."""
        return isinstance(function.__globals__, _Globals)

    def call(self, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = function(*map(self.shown, args), **{name: self.shown(value) for name, value in kwargs.items()})
        if self._raised is not None:  # no guard could tell whether a later call would raise it too
            raise self._raised
        return self.real(result)

    def shown(self, thing: Any, done: Done | None = None) -> Any:
        """What the running code gets in `thing`'s place."""
        is_outside = self.evaluator.reader.is_outside(thing)
        if isinstance(thing, type) and issubclass(thing, BaseException):
            return thing
        if isinstance(thing, _UNCHANGED) and not is_outside:
            return thing
        if isinstance(thing, Proxy) or (isinstance(thing, FunctionType) and self.owns(thing)):
            return thing
        if _is_container(thing) and not is_outside:
            return self._converted(thing, self.shown, done)
        if id(thing) not in self._proxies:
            self._proxies[id(thing)] = Proxy(self, thing)
        return self._proxies[id(thing)]

    def real(self, thing: Any, done: Done | None = None) -> Any:
        """The inverse of `shown`."""
        if isinstance(thing, Proxy):
            return _parts(thing)[1]
        if isinstance(thing, GeneratorType):
            return map(self.real, thing)
        return self._converted(thing, self.real, done) if _is_container(thing) else thing

    def _converted(self, container: Any, convert: Callable[[Any, Done], Any], done: Done | None) -> Any:
        """Once only, however many times it is nested in another."""
        done = {} if done is None else done
        if id(container) not in done:
            old = members(container)
            done[id(container)] = self._rebuilt(container, old, [convert(each, done) for each in old])
        return done[id(container)]

    def _rebuilt(self, container: Any, old: list[Any], new: list[Any]) -> Any:
        if all(map(operator.is_, old, new)):
            return container
        if isinstance(container, tuple):
            return type(container)._make(new) if is_record(container) else tuple(new)  # type: ignore[attr-defined]
        half = len(new) // 2
        copy = dict(zip(new[:half], new[half:], strict=True)) if isinstance(container, dict) else type(container)(new)
        return self.evaluator.reader.watch(copy)  # a change to the copy would not reach the original

    def _watch(self) -> None:
        """Follow the running code's lines until the parse ends: for origins, and to hold loops to the limits."""
        if not self._is_watching:
            self._is_watching = True
            self._cleanup.callback(sys.settrace, sys.gettrace())
            self._cleanup.callback(self._guard_identities)
            self._cleanup.callback(self._check_attributes)
            self._cleanup.callback(setattr, self.evaluator.tracer, "attribute", None)
            self.evaluator.tracer.attribute = self._own_attribute
            sys.settrace(self._on_call)

    def _own_attribute(self, tensor: Value, name: str) -> list[Any]:
        evaluator = self.evaluator
        return [self.shown(evaluator.attribute(tensor, name))] if evaluator.has(tensor, name) else []

    def _check_attributes(self) -> None:
        """Python finds a symbol's attribute before one of that name on the caller's object."""
        names = {name for code in self._codes.values() for each in nested_code(code) for name in each.co_names}
        hidden = sorted(name for name in names if name in _SYMBOLS_OWN or hasattr(torch.Tensor, name))
        for symbol, name in itertools.product(self.evaluator.reader.symbols(), hidden):
            if self.evaluator.shadows(symbol, name):
                raise self.evaluator.tracer.error(
                    f"an argument has its own attribute `{name}`, which a function that is run as bytecode cannot read",
                    "Pass the attribute as an argument.",
                )

    def _check_line(self, frame: FrameType, unseen: Collection[str]) -> None:
        """Refuse a line whose instructions would meet a symbol or a proxy with no call that could be followed."""
        evaluator = self.evaluator
        if "change" in unseen:
            raise evaluator.reader.side_effect("an attribute")
        targets = [_parts(proxy)[1] for proxy in self._proxies.values()]
        kinds = [kind for kind in (Mapping, Sequence) if kind.__name__.upper() in unseen]
        has_truth = any(isinstance(x, Number) and isinstance(x.value, bool) for x in frame.f_locals.values())
        if "__class__" in unseen:
            what, advice = "read `__class__`", "Write type(x)."
        elif "is" in unseen and (has_truth or "compare" in unseen):
            what, advice = "test a comparison with `is`", "Leave out `is True`, or write `not` for `is False`."
        elif any(isinstance(x, kind) and not isinstance(x, str) for x in targets for kind in kinds):
            what, advice = "match a container from outside it with a pattern", "Test it with `if`."
        else:
            return
        raise evaluator.tracer.error(f"a function that is run as bytecode cannot {what}", advice)

    def _guard_identities(self) -> None:
        """No proxy hears of an `is`, so where the code has one, objects that it could mistake must stay apart."""
        if any(map(_compares_identities, self._codes.values())):
            reader, alike = self.evaluator.reader, defaultdict(list)
            for thing in filter(reader.is_outside, (_parts(proxy)[1] for proxy in self._proxies.values())):
                alike[id(thing.__code__) if isinstance(thing, FunctionType) else type(thing)].append(thing)
            for things in alike.values():
                for one, other in itertools.combinations(things, 2):
                    reader.keep_apart(one, other)
            reader.keep_inputs_apart()

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not isinstance(frame.f_globals, _Globals):
            return None
        evaluator, latest, unseen = self.evaluator, -1, _unseen(frame.f_code)
        place = replace(frame.f_globals.place, name=frame.f_code.co_name)
        evaluator.count_step()
        frame.f_trace_opcodes = _jumps_to_itself(frame.f_code)

        def on_event(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal latest
            if event in ("line", "opcode"):
                if not place.quiet:
                    evaluator.tracer.origin = place.origin(frame.f_lineno or 0)
                if frame.f_lineno in unseen:
                    self._check_line(frame, unseen[frame.f_lineno])
                evaluator.count_step() if frame.f_lasti <= latest else evaluator.check_size()
                latest = frame.f_lasti
            elif event == "exception":
                self._note_exception(arg[1])
            elif event == "return" and not place.quiet and isinstance(arg, Value | tuple | list | dict):
                self._note_variables(frame)
            return on_event

        return on_event

    def _note_exception(self, error: BaseException) -> None:
        if self._raised is None and not isinstance(error, StopIteration | GeneratorExit):
            reason = f"an epilogue cannot catch exceptions, and this line raises {type(error).__name__}: {error}"
            caught = EpilogueError(reason, self.evaluator.tracer.origin, "Test for the case with `if` instead.")
            self._raised = error if isinstance(error, EvtcError) else caught

    def _note_variables(self, frame: FrameType) -> None:
        """Name the frame's tensors. Those that were loaded on the last line are the ones that it returns."""
        if frame.f_code.co_name.endswith("expr>"):
            return
        tensors = {name: value for name, value in frame.f_locals.items() if isinstance(value, Value)}
        for name, value in tensors.items():
            self.evaluator.name_value(name, value)
        if returned := [(name, tensors[name]) for name in _last_loads(frame) if name in tensors]:
            self.evaluator.returned = returned


@lru_cache(maxsize=512)
def _jumps_to_itself(code: CodeType) -> bool:
    """As `while True: pass` does, which gives no line events."""
    return any("JUMP" in each.opname and each.argval == each.offset for each in dis.get_instructions(code))


@lru_cache(maxsize=512)
def _unseen(code: CodeType) -> dict[int, set[str]]:
    """By line, what `Native._check_line` looks for."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found: dict[int, set[str]] = defaultdict(set)
    instructions = list(dis.get_instructions(code))
    for earlier, last, each in zip(instructions[-1:] + instructions, instructions, instructions[1:], strict=False):
        line = lines.get(each.offset) or 0
        if each.opname in ("STORE_ATTR", "DELETE_ATTR"):
            found[line].add("change")
        elif each.opname == "LOAD_ATTR" and each.argval == "__class__":
            found[line].add("__class__")
        elif each.opname in ("MATCH_MAPPING", "MATCH_SEQUENCE"):
            found[line].add(each.opname.removeprefix("MATCH_"))
        elif each.opname == "IS_OP" and isinstance(last.argval, bool):
            found[line].update(["is", "compare"] if earlier.opname == "COMPARE_OP" else ["is"])
    return dict(found)


def _compares_identities(code: CodeType) -> bool:
    pairs = (pair for each in nested_code(code) for pair in itertools.pairwise(dis.get_instructions(each)))
    return any(second.opname == "IS_OP" and first.opname != "LOAD_CONST" for first, second in pairs)


def _last_loads(frame: FrameType) -> list[str]:
    names: list[str] = []
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            break
        operands = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname.startswith(("STORE", "RETURN")) and instruction.offset < frame.f_lasti:
            names, operands = [], operands[1:]
        if "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF":
            names.extend(operands)
    return names


def _is_container(thing: Any) -> bool:
    return type(thing) in (tuple, list, dict, set) or (is_record(thing) and not own_members(type(thing)))


class _Globals(dict[str, Any]):
    """Reads each global through the evaluator, when the code asks for it."""

    def __init__(self, native: Native, place: Code) -> None:
        self.native, self.place = native, place
        self.super: tuple[Any, Any] | None = None  # what `super()` means here
        function: Any = place.function  # whose `__builtins__` the type stubs leave out
        own = function.__builtins__
        super().__init__(__builtins__={**own, "__import__": self._import, "__build_class__": self._refuse_class})

    def __missing__(self, name: str) -> Any:
        value = self.native.evaluator.global_value(self.place.function, name)
        if value is super and (implied := self.super):
            return lambda *args: self.native.shown(super)(*(args or implied))
        return self.native.shown(value)

    def _import(self, name: str, globals: Any, locals: Any, names: Sequence[str] | None, level: int) -> Any:
        return self.native.shown(self.native.evaluator.import_module(self.place.function, name, names or (), level))

    def _refuse_class(self, *args: Any, **kwargs: Any) -> None:
        raise self.native.evaluator.tracer.error("an epilogue cannot define a class", "Define it outside the function.")


def _parts(proxy: "Proxy") -> tuple[Native, Any]:
    return object.__getattribute__(proxy, "parts")


def _forward(action: Callable[..., Any]) -> Callable[..., Any]:
    """A special method that calls `action(evaluator, target, *args)`."""

    def method(proxy: "Proxy", /, *args: Any, **kwargs: Any) -> Any:
        native, target = _parts(proxy)
        keywords = {name: native.real(value) for name, value in kwargs.items()}
        return native.shown(action(native.evaluator, target, *map(native.real, args), **keywords))

    return method


def _refuse_change(evaluator: "Evaluator", target: Any, *args: Any) -> None:
    raise evaluator.reader.side_effect(f"a {type(target).__name__} from outside it")


class Proxy:
    """Stands for an object in code that Python runs."""

    def __init__(self, native: Native, target: Any) -> None:
        object.__setattr__(self, "parts", (native, target))

    def __getattribute__(self, name: str) -> Any:
        native, target = _parts(self)
        # `isinstance` asks for `__class__`, and must not take a proxy for what it stands for.
        return Proxy if name == "__class__" else native.shown(native.evaluator.attribute(target, name))

    def __iter__(self) -> Iterator[Any]:
        native, target = _parts(self)
        return map(native.shown, native.evaluator.contents(target))

    def __len__(self) -> int:
        native, target = _parts(self)
        return int(native.evaluator.length(target))

    __call__ = _forward(lambda evaluator, target, /, *args, **kwargs: evaluator.call(target, args, kwargs))
    __getitem__ = _forward(lambda evaluator, target, key: evaluator.item(target, key))
    __contains__ = _forward(lambda evaluator, target, thing: evaluator.contains(target, thing))
    __bool__ = _forward(lambda evaluator, target: evaluator.truth(target))
    __eq__ = _forward(lambda evaluator, target, other: evaluator.operate(operator.eq, target, other))
    __hash__ = _forward(lambda evaluator, target: evaluator.identify(target) or hash(target))
    __str__ = _forward(lambda evaluator, target: evaluator.call(str, [target], {}))
    __repr__ = _forward(lambda evaluator, target: evaluator.call(repr, [target], {}))
    __format__ = _forward(lambda evaluator, target, spec: evaluator.call(format, [target, spec], {}))
    __index__ = _forward(lambda evaluator, target: operator.index(evaluator.plain(target)))
    __enter__ = _forward(lambda evaluator, target: as_block(evaluator, target).__enter__())
    __exit__ = _forward(lambda evaluator, target, *error: target.__exit__())
    __setattr__ = __delattr__ = __setitem__ = __delitem__ = __ior__ = _forward(_refuse_change)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = getattr(operator, f"__{name}__")
    return _forward(lambda evaluator, *operands: evaluator.operate(function, *operands[:: -1 if reflected else 1]))


for _name in (*BINARY, *UNARY, "lt", "le", "gt", "ge"):
    setattr(Proxy, f"__{_name}__", _operator(_name))
for _name in BINARY:
    setattr(Proxy, f"__r{_name}__", _operator(_name, reflected=True))
