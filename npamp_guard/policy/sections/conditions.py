"""`when`: a CEL expression over a call."""

import re
from typing import Any

from npamp_guard.core.text import printable
from npamp_guard.policy.document.values import Value
from npamp_guard.policy.limits import MAX_CONDITION_CHARS
from npamp_guard.policy.problems import quoted, suggestion

# Each variable, and the field of `Call` that it comes from.
VARIABLES = {
    "args": "arguments",
    **{name: name for name in ("tool", "method", "protocol", "server", "agent", "model", "effect", "user")},
}
_TYPE_NAMES = ("int", "uint", "double", "bool", "string", "bytes", "list", "map", "type", "null_type")
_BOUND_BY_MACRO = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(\w+)\s*,")
_SELECTED_ARGUMENT = re.compile(r"\bargs\.(\w+)")
_ARGS_AS_A_WHOLE = re.compile(r"\bargs\b(?!\.\w++\s*+(?!\(|//))")
_USER_FIELDS = ("id", "verified", "claims")
_SELECTED_OF_USER = re.compile(r"(?<![\w.])user\b(?:\s*\.\s*(\w+))?")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_FUNCTIONS = """size contains startsWith endsWith matches dyn timestamp duration int uint double bool string
    bytes type getFullYear getMonth getDayOfYear getDayOfMonth getDate getDayOfWeek getHours getMinutes
    getSeconds getMilliseconds""".split()


class Undecidable(Exception):
    """The message names the kind of failure, and nothing from the call."""


class Condition:
    def __init__(self, value: Value) -> None:
        import cel  # slow to import, and most policies have no condition

        source = value.text()
        if len(source) > MAX_CONDITION_CHARS:
            raise value.error(f"a condition may have at most {MAX_CONDITION_CHARS} characters")
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            detail = str(error).partition("Syntax error: ")[2].partition(" expecting")[0].partition("\n")[0]
            raise value.error(f"{quoted(source)} is not a CEL expression: {printable(detail)}") from None
        known = {*VARIABLES, *_TYPE_NAMES, *_BOUND_BY_MACRO.findall(source)}
        for name in self._program.variables():
            if name not in known:
                raise value.error(f"the condition has no {quoted(name)}; {suggestion(name, VARIABLES)}")
        for name in self._program.functions():
            if name[0].isalpha() and name not in _FUNCTIONS:
                raise value.error(f"CEL has no function {quoted(name)}; {suggestion(name, _FUNCTIONS)}")
        self._variables = [name for name in self._program.variables() if name in VARIABLES]
        self.reads = frozenset(VARIABLES[name] for name in self._variables)
        if "user" in self.reads and _reads_claims(value):
            self.reads |= {"claims"}
        # Handing CEL a value copies it, so it is given only the arguments that the source selects.
        self._selected = None if _ARGS_AS_A_WHOLE.search(source) else set(_SELECTED_ARGUMENT.findall(source))
        self._spellings = set(re.findall(r"""[.'"](\w+)""", source))
        self._arguments = {name.casefold() for name in self._spellings}

    def holds(self, facts: dict[str, Any]) -> bool:
        if "arguments" in self.reads:
            self._refuse_twins(arguments := facts["args"])
            if self._selected is not None and isinstance(arguments, dict):
                facts = facts | {
                    "args": {name: arguments[name] for name in self._selected & arguments.keys()}
                }
        try:
            result = self._program.execute({name: facts[name] for name in self._variables})
        except KeyError:
            what = "an argument or a claim" if "claims" in self.reads else "an argument"
            raise Undecidable(f"{what} that it needs is missing") from None
        except Exception:
            raise Undecidable("an argument is not of the type that it needs") from None
        if not isinstance(result, bool):
            raise Undecidable("it gave neither true nor false")
        return result

    def _refuse_twins(self, value: Any) -> None:
        """Go and .NET servers would take `Amount` for the `amount` that the condition looked at."""
        if isinstance(value, dict):
            for key, member in value.items():
                if key.casefold() in self._arguments:
                    if key not in self._spellings:
                        raise Undecidable("an argument differs only in letter case from one that it names")
                    self._refuse_twins(member)
        elif isinstance(value, list):
            for item in value:
                self._refuse_twins(item)


def _reads_claims(condition: Value) -> bool:
    """Also refuses a field that `user` does not have."""
    selected = _SELECTED_OF_USER.findall(_STRING.sub("''", condition.text()))
    if "user" not in _BOUND_BY_MACRO.findall(condition.text()):
        for name in selected:
            if name and name not in _USER_FIELDS:
                raise condition.error(f"`user` has no {quoted(name)}; {suggestion(name, _USER_FIELDS)}")
    return not selected or not {"id", "verified"}.issuperset(selected)
