"""Run a local vision-language model over a whole dataset."""

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from vlmbatch.api.arrow import ResultList, to_arrow, to_pandas
    from vlmbatch.api.export import Exported, export
    from vlmbatch.api.model import Model
    from vlmbatch.api.records import Answer, Box, Delta, Result, TextLine
    from vlmbatch.api.results import Results
    from vlmbatch.errors import UsageError, VlmbatchError

    __version__: str

__all__ = [
    "Answer",
    "Box",
    "Delta",
    "Exported",
    "Model",
    "Result",
    "ResultList",
    "Results",
    "TextLine",
    "UsageError",
    "VlmbatchError",
    "export",
    "to_arrow",
    "to_pandas",
]

_HOMES = {
    "Model": "api.model",
    "Results": "api.results",
    **dict.fromkeys(("ResultList", "to_arrow", "to_pandas"), "api.arrow"),
    **dict.fromkeys(("Exported", "export"), "api.export"),
    **dict.fromkeys(("Answer", "Box", "Delta", "Result", "TextLine"), "api.records"),
    **dict.fromkeys(("UsageError", "VlmbatchError"), "errors"),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
