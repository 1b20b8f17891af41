"""Finds the function that the user wrote behind partials, decorators, classes and callable instances."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, get_origin

WRITE_A_FUNCTION = "Register a function with named parameters that calls it"


class UnusableCallable(Exception):
    """A callable cannot be used as a tool. The message says why, and how to fix it."""


def name_of(function: object) -> str:
    """Return the `__name__` of the callable or of a function that it wraps, or else the name of its class."""
    names = (getattr(layer, "__name__", None) for layer in _layers(function))
    return next((name for name in names if name and name != "__call__"), type(_instance_of(function)).__name__)


def docstring_of(function: object) -> str | None:
    """Return the callable's docstring, or else the first docstring among the functions that it wraps.

    For a callable instance, the docstring of `__call__` is preferred to the docstring of the class.
    """
    layers = sorted(_layers(function), key=lambda layer: not hasattr(layer, "__name__"))
    docstrings = (layer.__doc__ for layer in layers if not isinstance(layer, partial) or "__doc__" in vars(layer))
    return next((text for text in docstrings if isinstance(text, str)), None)


def is_for_pydantic_ai(given: object) -> bool:
    """Return whether `given` is a `pydantic_ai.Tool`, or a function whose first parameter is a `RunContext`.

    The check does not import Pydantic AI.
    """
    if "pydantic_ai" not in sys.modules:
        return False
    if isinstance(given, sys.modules["pydantic_ai"].Tool):
        return True
    with suppress(UnusableCallable):
        first = parameters_of(given)[:1] if callable(given) else []
        return any(_is_run_context(one.annotation, globals_of(given)) for one in first)
    return False


def _is_run_context(annotation: object, names: Mapping[str, Any]) -> bool:
    """Return whether an annotation means Pydantic AI's `RunContext`. A string annotation is looked up in `names`."""
    if isinstance(annotation, str):
        if (name := annotation.strip("'\"").partition("[")[0]) not in names:
            return name in ("RunContext", "pydantic_ai.RunContext")
        annotation = names[name]
    return (get_origin(annotation) or annotation) is sys.modules["pydantic_ai"].RunContext


def is_class(function: object) -> bool:
    """Return whether the callable is a class, or wraps a class."""
    return any(isinstance(layer, type) for layer in _layers(function))


def fixed_keywords(function: object) -> set[str]:
    """Return the names of the keyword arguments that a `functools.partial` has already supplied to the function."""
    return {name for layer in _layers(function) if isinstance(layer, partial) for name in layer.keywords}


def parameters_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> list[inspect.Parameter]:
    """Return the function's parameters, except those that a `functools.partial` has already supplied."""
    try:
        signature = inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        raise UnusableCallable(f"Python cannot inspect its parameters. {WRITE_A_FUNCTION}") from None
    fixed = fixed_keywords(function)
    return [one for one in signature.parameters.values() if one.name not in fixed]


def wrapper_accepts(function: Callable[..., Any], args: Sequence[object], keywords: Mapping[str, object]) -> bool:
    """Return whether the callable's own signature, ignoring any function that it wraps, accepts these arguments.

    A wrapper that has no signature is assumed to accept them.
    """
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
    except ValueError:
        return True
    except TypeError:
        return False
    return True


def check(function: object) -> None:
    """Raise `UnusableCallable` if the object is not callable, or if calling it by keyword would not run its body.

    Examples are a generator function, and a method without an instance.
    """
    if not callable(function):
        raise UnusableCallable(f"it is a {type(function).__name__}. Pass a function, and any option by keyword")
    *_, written = _layers(function)
    is_context_manager = getattr(function, "__globals__", {}).get("__name__") == "contextlib"
    if _yields(function) or (is_context_manager and _yields(written)):
        raise UnusableCallable("it yields. Return its result instead")
    if isinstance(function, type) and any("__call__" in vars(base) for base in function.__mro__):
        raise UnusableCallable("it is a class whose instances are callable. Register an instance")
    if inspect.isfunction(function) and hasattr(function, "dispatch") and hasattr(function, "registry"):
        raise UnusableCallable(f"a singledispatch function needs a positional argument. {WRITE_A_FUNCTION}")
    if inspect.isfunction(function) and _lacks_instance(function):
        raise UnusableCallable("it is a method without an instance. Register it as app.tool(instance.method)")


def globals_of(function: object) -> dict[str, Any]:
    """Return the globals of the module in which the function's annotations were written."""
    *_, written = _layers(function)
    if isinstance(written, type) and written.__module__ in sys.modules:
        return vars(sys.modules[written.__module__])
    return getattr(written, "__globals__", {})


def enclosing_locals(function: object, annotations: str) -> dict[str, Any]:
    """Return the local variables of the functions enclosing `function` whose names occur in the text `annotations`.

    They are needed to resolve a nested function's type annotations. Only enclosing functions that are still on the call
    stack are searched.
    """
    *_, written = _layers(function)
    qualified_name, names = getattr(written, "__qualname__", ""), set(re.findall(r"\w+", annotations))
    found: dict[str, Any] = {}
    frame = inspect.currentframe() if "<locals>" in qualified_name else None
    while frame:
        if qualified_name.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {name: value for name, value in frame.f_locals.items() if name in names} | found
        frame = frame.f_back
    return found


def _layers(function: Any) -> Iterator[Any]:
    """Yield the callable and then each callable that it wraps, from the outermost to the innermost."""
    yield function
    if isinstance(function, partial):
        yield from _layers(function.func)
    elif hasattr(function, "__wrapped__"):
        yield from _layers(function.__wrapped__)
    elif callable(function) and not isinstance(function, type) and inspect.ismethod(function.__call__):
        yield from _layers(function.__call__)


def _instance_of(function: object) -> object:
    """Return the instance that a method is bound to, looking through partials. Return any other callable itself."""
    return _instance_of(function.func) if isinstance(function, partial) else getattr(function, "__self__", function)


def _lacks_instance(function: Callable[..., Any]) -> bool:
    """Return whether the function is a method that was taken from its class, and so still needs `self` or `cls`."""
    owner = function.__qualname__.rpartition(".")[0]
    is_in_class = owner and not owner.endswith("<locals>")
    return bool(is_in_class) and any(str(one) in ("self", "cls") for one in parameters_of(function)[:1])


def _yields(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
