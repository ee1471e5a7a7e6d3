"""Regular expressions that are compiled at their first use. Most runs use few of the guard's many."""

import re
from typing import Any, cast


class _Pattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        """Python asks only once for each method, since the instance has it from then on."""
        setattr(self, name, found := getattr(re.compile(self.pattern, self._flags), name))
        return found


def compile[Text: (str, bytes)](pattern: Text, flags: int = 0) -> re.Pattern[Text]:
    """Use the result's own methods: the functions of `re` do not take it."""
    return cast("re.Pattern[Text]", _Pattern(pattern, flags))
