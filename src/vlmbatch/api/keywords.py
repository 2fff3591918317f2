"""Gives a method the keywords of groups of options."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from vlmbatch.errors import keyword_names
from vlmbatch.options.declare import Options

Method = TypeVar("Method", bound=Callable[..., Any])
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def takes(*groups: type[Options]) -> Callable[[Method], Method]:
    """The method's `**options` are those of `groups`. Its signature shows them, and refuses any other."""

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        parameters = {name: one for name, one in signature.parameters.items() if one.kind != one.VAR_KEYWORD}
        for one in (one for group in groups for one in group.declared() if one.option.only != "cli"):
            if one.name not in parameters:
                parameters[one.name] = inspect.Parameter(one.name, _KEYWORD, default=one.default)

        @functools.wraps(method)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - parameters.keys():
                raise TypeError(f"{method.__qualname__}() got an unexpected keyword argument {name!r}")
            with keyword_names():
                return method(*arguments, **keywords)

        checked.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
        return cast(Method, checked)

    return decorate
