"""Objects that stand for what an engine imports, but rarely uses in the code that we run."""

import operator
import sys
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, ClassVar

from kvcheck.errors import CheckError, one_line


class Placeholder:
    """Stands for a value that is computed only when something depends on it.

    While a module is being imported, what merely declares (a base class, an annotation, a
    decorator, an attribute) yields another placeholder. Any other use, and every use afterwards,
    acts on the real value or raises CheckError, so that a placeholder never decides a branch.
    """

    import_depth: ClassVar[int] = 0
    """How many of an engine's modules are in the middle of being imported."""

    def __init__(self, name: str, compute: Callable[[], Any]) -> None:
        self._placeholder_name = name
        self._placeholder_compute = compute
        self._placeholder_value: list[Any] = []

    def __repr__(self) -> str:
        return f"<placeholder for {self._placeholder_name}>"

    def __getattr__(self, name: str) -> Any:
        # typing, dataclasses, enum and abc probe for these, and must hear "absent".
        if name.startswith(("__", "_placeholder_")) and name != "__version__":
            raise AttributeError(name)
        if not Placeholder.import_depth:
            return getattr(resolve(self), name)
        return Placeholder(f"{self._placeholder_name}.{name}", lambda: getattr(resolve(self), name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            keywords = {name: resolve(value) for name, value in kwargs.items()}
            return resolve(self)(*map(resolve, args), **keywords)

        result = _now_or_later(f"{self._placeholder_name}()", call)
        if Placeholder.import_depth and len(args) == 1 and type(args[0]) is FunctionType:
            # Used as a decorator: the next decorator out may need a function's name and signature.
            return wraps(args[0])(lambda *args, **kwargs: resolve(result)(*args, **kwargs))
        return result

    def __getitem__(self, key: Any) -> Any:
        return _now_or_later(f"{self._placeholder_name}[]", lambda: resolve(self)[resolve(key)])

    def __or__(self, other: Any) -> Any:
        return _now_or_later(self._placeholder_name, lambda: resolve(self) | resolve(other))

    def __ror__(self, other: Any) -> Any:
        return _now_or_later(self._placeholder_name, lambda: resolve(other) | resolve(self))

    def __eq__(self, other: object) -> Any:
        if Placeholder.import_depth:  # typing compares the members of a union.
            return self is other
        return resolve(self) == resolve(other)

    def __bool__(self) -> bool:
        """`TypeVar` asks whether it was given a bound."""
        return sys._getframe(1).f_globals.get("__name__") == "typing" or bool(resolve(self))

    def __hash__(self) -> int:
        return id(self)

    def __get_pydantic_core_schema__(self, *context: object) -> dict[str, str]:
        """As the type of a field, it takes any value."""
        return {"type": "any"}

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        """A class may be declared on a placeholder, but it lacks what it would have inherited."""
        name = self._placeholder_name

        def refuse(cls: type, *args: Any, **kwargs: Any) -> Any:
            if Placeholder.import_depth:
                return object.__new__(cls)
            raise CheckError(f"{cls.__name__} needs its base {name}, which is stubbed")

        members = {
            "__new__": refuse,
            "__init_subclass__": lambda cls, **options: None,
            "__class_getitem__": classmethod(lambda cls, parameters: cls),
        }
        return (type(name, (), members),)


def resolve(value: Any) -> Any:
    """The real value, if `value` is a placeholder."""
    if type(value) is not Placeholder:
        return value
    if not value._placeholder_value:
        try:
            value._placeholder_value.append(resolve(value._placeholder_compute()))
        except CheckError:
            raise
        except Exception as error:
            raise CheckError(f"cannot load {value._placeholder_name}: {one_line(error)}") from error
    return value._placeholder_value[0]


def _now_or_later(name: str, compute: Callable[[], Any]) -> Any:
    return Placeholder(name, compute) if Placeholder.import_depth else compute()


def _forward(method: str, operation: Callable[..., Any]) -> None:
    setattr(Placeholder, f"__{method}__", lambda *operands: operation(*map(resolve, operands)))


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: operation(left, right)


for _builtin in (float, int, iter, len, str, format):
    _forward(_builtin.__name__, _builtin)
for _name in ("contains", "index", "invert", "neg", "setitem", "lt", "le", "gt", "ge"):
    _forward(_name, getattr(operator, f"__{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "lshift", "rshift"):
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", _reflected(getattr(operator, f"__{_name}__")))
_forward("instancecheck", _reflected(isinstance))
_forward("subclasscheck", _reflected(issubclass))
_forward("enter", lambda manager: manager.__enter__())
_forward("exit", lambda manager, *failure: manager.__exit__(*failure))


class Omitted(CheckError, AttributeError):
    """An absent attribute to `getattr` with a default, and otherwise a CheckError."""


class Stub:
    """A few attributes in place of a large object. Reading any other is kvcheck's fault."""

    def __init__(self, stands_for: str, /, **attributes: Any) -> None:
        vars(self).update(attributes, _stands_for=stands_for)

    def __getattr__(self, name: str) -> Any:
        raise Omitted(f"the engine reads {name} of its {self._stands_for}, which kvcheck omits")
