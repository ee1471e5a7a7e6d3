"""The contained app as a process: signals, the terminal, its exit status, and when it may not start."""

import os
import select
import signal
import sys
import termios

import pytest

from tests.contain.projects import needs_containment
from tests.contain.test_files import ALLOW_RULES
from tests.harness import DEFAULT, PATIENCE

pytestmark = needs_containment

AT_A_TERMINAL = """
import os, signal, time
interrupts = []
signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
signal.signal(signal.SIGUSR1, lambda *_: os._exit(len(interrupts)))
with open("/dev/tty") as terminal:
    print("hello", input("name? "), os.isatty(1), os.get_terminal_size(terminal.fileno()).columns)
while not interrupts:
    time.sleep(0.01)
print("interrupted")
time.sleep(60)
"""


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "read n; exit $n"], 7), (["sh", "-c", "kill -TERM $$"], 143), (["no-such-program"], 127)],
)
def test_the_exit_status_is_the_apps(new_project, command, status):
    ran = new_project().run("run", "--contain", "--", *command, input="7\n")
    assert ran.returncode == status and "Traceback" not in ran.stderr


def test_the_guard_cannot_be_seen_or_signalled_and_passes_signals_on(new_project):
    app = new_project().probe("--contain")
    guard = app.process.pid
    assert app("sorted(filter(str.isdigit, os.listdir('/proc')))") == ["1", str(app("os.getpid()"))]
    assert "ProcessLookupError" in app.fails(f"os.kill({guard}, 0)")
    app.fails("os.listdir('/proc/1/root')")  # which takes the same right as tracing it
    app("signal.signal(signal.SIGALRM, signal.SIG_IGN), signal_own_group(signal.SIGALRM)")  # the guard's too
    app("signal.signal(signal.SIGTERM, lambda *_: os._exit(5))")
    app.process.terminate()
    assert app.process.wait(PATIENCE) == 5


def test_the_app_and_its_children_die_with_the_guard(new_project):
    app = new_project().probe("--contain")
    app("subprocess.Popen(['sleep', '600'], start_new_session=True).pid")
    app.process.kill()
    assert app.has_ended()


def test_the_terminal_works_and_ctrl_c_arrives_once(new_project):
    project, (ours, theirs) = new_project(files={"app.py": AT_A_TERMINAL}, terminal=True), os.openpty()
    termios.tcsetwinsize(theirs, (24, 91))
    screen = project.enter_context(open(ours, "r+b", buffering=0))  # noqa: SIM115
    with open(theirs, "r+b", buffering=0) as terminal:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        guard = project.start("run", "--contain", "--", sys.executable, "app.py", **streams)

    def expect(text, shown=b""):
        while text not in shown:
            assert select.select([screen], [], [], PATIENCE)[0], shown
            shown += screen.read(1024)

    expect(b"name? ")
    screen.write(b"you\n")
    expect(b"hello you True 91")
    screen.write(b"\x03")
    expect(b"interrupted")
    guard.send_signal(signal.SIGUSR1)
    assert guard.wait(PATIENCE) == 1


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"namespaces": False}, "user.max_user_namespaces"),
        ({"nft": False}, "Install the package nftables"),
        ({"landlock": 0}, "Linux 6.2"),
    ],
)
def test_where_it_cannot_contain_it_says_why_and_starts_nothing(new_project, machine, advice):
    ran = new_project(DEFAULT + ALLOW_RULES, **machine).run("run", "--contain", "--", "/bin/echo", "ran")
    assert (ran.returncode, ran.stdout) == (2, "")
    assert "the app was not started" in ran.stderr and advice in ran.stderr and "Traceback" not in ran.stderr


def test_a_plain_run_mentions_the_flag_and_its_options_need_it(new_project):
    project = new_project()
    assert "--contain" in project.run("run", "--", "true").stderr
    ran = project.run("run", "--publish", "8000", "--", "true")
    assert ran.returncode == 2 and "add --contain" in ran.stderr
