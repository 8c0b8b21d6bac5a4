"""Simulators on the network: the wire protocol, the server and the Python client."""

from typing import TYPE_CHECKING, Any, NoReturn

from paceline.errors import InputError, import_extra

if TYPE_CHECKING:
    from paceline.serving.client import Client as Client
    from paceline.serving.server import Server as Server


def __getattr__(name: str) -> Any:
    """Both need the extra, which the command's flags and `import paceline` must not."""
    if name not in ("Client", "Server"):
        raise AttributeError(f"module 'paceline.serving' has no attribute {name!r}")
    try:
        return getattr(import_extra(f"paceline.serving.{name.lower()}", "serve", f"The {name.lower()}"), name)
    except InputError as error:
        return _stand_in(name, str(error))


def _stand_in(name: str, message: str) -> type:
    """A class that fails when it is used, so that `help(paceline)` and `import *` work without the extra."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(message)

    return type(name, (), {"__doc__": message} | dict.fromkeys(("__new__", "load", "resume"), refuse))
