import contextlib

import pytest

from tests.contain.projects import Project


def _projects():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Project(*arguments, **options))


new_project = pytest.fixture(_projects, name="new_project")
module_project = pytest.fixture(_projects, name="module_project", scope="module")
