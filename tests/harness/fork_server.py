"""Imports some modules once, then forks a process for each command that processes.py sends.

It runs under either MAF version, so it imports nothing of this project unless it is told to:

    python fork_server.py SOCKET_DESCRIPTOR MODULE...

`package.*` stands for every module in the package. A path that ends in `.py` is run.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
import tempfile


def preload(name):
    if name.endswith(".py"):
        runpy.run_path(name)
        return
    with contextlib.suppress(Exception):  # a command that needs the module will fail, and say why
        module = importlib.import_module(name.removesuffix(".*"))
        for found in pkgutil.iter_modules(module.__path__) if name.endswith(".*") else ():
            if found.name not in ("__main__", "demo", "addons", "sitecustomize"):
                preload(f"{module.__name__}.{found.name}" + ".*" * found.ispkg)


def fork_for_each_command(control):
    """Returns only in a new process, with its job. The server ends when its client has gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if os.fork() == 0:
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return fork_and_report(socket.socket(fileno=descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_and_report(channel, streams):
    """Only a parent can learn an exit status, so one stays behind to pass it on."""
    with channel, channel.makefile("rb") as lines:
        job = json.loads(lines.readline())
        pid = os.fork()
        for number, descriptor in enumerate(streams):
            if pid == 0:
                os.dup2(descriptor, number)
            os.close(descriptor)
        if pid == 0:
            return job
        with contextlib.suppress(OSError):
            channel.send(b"%d\n" % pid)
            channel.send(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)


def reopen_streams():
    """Python chose their buffering for the server's own descriptors."""
    unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        before = getattr(sys, name)
        buffering = 1 if number == 2 or (number and unbuffered) else -1
        mode = "w" if number else "r"
        stream = open(number, mode, buffering, before.encoding, before.errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def run_as_python_would(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    reopen_streams()
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        preload(name)
    gc.freeze()  # or each process would copy every page, as its collector visited them
    gc.enable()
    run_as_python_would(**fork_for_each_command(socket.socket(fileno=int(sys.argv[1]))))
