"""Child processes forked from a server that has imported the libraries, which takes seconds."""

import multiprocessing
import os
import sys
from contextlib import ExitStack, chdir, contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

_TIMEOUT_SECONDS = 300


def get_forkserver_context():
    """Start the fork server unless it is running, and return its ``multiprocessing`` context."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.forkserver_preload"])
    with chdir(Path(__file__).parents[1]):  # the server finds ``tests`` in its working directory
        forkserver.ensure_running()
    return context


def call_with_stderr_file(path, function, *arguments):
    """Call ``function`` in a child, with stderr appended to ``path`` instead of the server's."""
    with path.open("ab") as file:
        os.dup2(file.fileno(), 2)
    return function(*arguments)


def _execute_source(source, arguments, environment):
    os.environ.clear()  # the server has the environment of the test that started it
    os.environ.update(environment)
    sys.argv = ["-c", *arguments]
    exec(source, {"__name__": "__main__"})


@contextmanager
def start_program(source, *arguments, environment=None):
    """Yield a process that runs like ``python -c source *arguments``, and kill it on exit.

    ``environment`` is added to ``os.environ``. The process does not run ``atexit`` handlers.
    """
    process = get_forkserver_context().Process(
        target=_execute_source,
        args=(source, [*map(str, arguments)], os.environ | (environment or {})),
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_program(source, *arguments):
    """Return the exit code of :func:`start_program`'s process; ``-N`` if signal N ended it."""
    with start_program(source, *arguments) as process:
        process.join(_TIMEOUT_SECONDS)
        assert process.exitcode is not None, f"no exit within {_TIMEOUT_SECONDS} s"
        return process.exitcode


def run_ranks(source, *arguments, world_size, environment):
    """Run a program once for each ``RANK``, and assert that every process exits with code 0."""
    with ExitStack() as stack:
        running = {}
        for rank in range(world_size):
            variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
            program = start_program(source, *arguments, environment=environment | variables)
            process = stack.enter_context(program)
            running[process.sentinel] = rank, process
        while running:  # the other ranks would wait for a failed one indefinitely
            sentinels = wait(running, _TIMEOUT_SECONDS)
            assert sentinels, f"no exit within {_TIMEOUT_SECONDS} s"
            rank, process = running.pop(sentinels[0])
            process.join()
            assert process.exitcode == 0, f"rank {rank} exited with code {process.exitcode}"
