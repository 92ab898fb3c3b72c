"""The `weproxy` command, in a fork of a process that has imported it. Imports take longer than most commands."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from weproxy import cli

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__])


def weproxy(*arguments, check=False):
    command = ["weproxy", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _forks.Process(target=_run, args=(command, dict(os.environ), outputs), daemon=True)
        process.start()
        process.join()
        result = subprocess.CompletedProcess(command, process.exitcode, *(path.read_text() for path in outputs))
    if check:
        result.check_returncode()
    return result


def _run(command, variables, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = command
    cli.main()
