"""Where the command and the workers begin."""

import gc
from importlib import import_module


def command() -> None:
    _run("weproxy.cli")


def _run(module: str) -> None:
    """Import with the collector off: it would find next to nothing, and take half of a short command's time."""
    gc.disable()
    main = import_module(module).main
    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    _run("weproxy.server.worker")
