"""The keys that keep an app in and its secrets out. See docs/containment.md and docs/secrets.md."""

from typing import Annotated

from pydantic import BeforeValidator, Field, model_validator

from npamp_guard.settings.values import FilePath, Secret, Section


class Contain(Section):
    publish: tuple[Annotated[int, Field(ge=1, le=65535)], ...] = ()
    share: tuple[FilePath, ...] = ()


def _from_a_switch(value: object) -> object:
    return ({} if value else None) if isinstance(value, bool) else value


ContainKey = Annotated[Contain | None, BeforeValidator(_from_a_switch)]


class HeldSecret(Secret):
    """An entry of `secrets`. With neither `env` nor `file`, the value is in the variable `name`."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,127}$")]
    urls: Annotated[tuple[str, ...], Field(min_length=1)]
    peers: tuple[str, ...] = ()  # for an egress: whose calls may use it
    agents: tuple[str, ...] = ()  # empty: any

    @model_validator(mode="before")
    @classmethod
    def _by_its_name(cls, given: object) -> object:
        if isinstance(given, dict) and "env" not in given and "file" not in given:
            return given | {"env": str(given.get("name"))}
        return given
