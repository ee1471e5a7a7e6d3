"""The keys that say whose tokens prove a user. See docs/identity.md."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from npamp_guard.settings.values import Address, FilePath, Section, http_url

# Neither `none` nor HS256 and its kin, with which whoever can verify a token can also make one.
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]


def secure_url(url: str) -> str:
    parts = urlsplit(http_url(url))
    if parts.scheme != "https" and not Address(parts.hostname or "", 0).is_loopback:
        raise ValueError("expected an https:// URL, since whoever can change the keys can be any user")
    return url.strip()


def _as_a_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


SecureUrl = Annotated[str, AfterValidator(secure_url)]
Name = Annotated[str, Field(min_length=1)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]


class Issuer(Section):
    issuer: Name  # exactly as tokens have it in `iss`
    audience: Annotated[tuple[Name, ...], BeforeValidator(_as_a_list), Field(min_length=1)]
    id_claim: Name = "sub"
    algorithms: Annotated[tuple[Algorithm, ...], BeforeValidator(_as_a_list), Field(min_length=1)] = (
        "RS256",
        "PS256",
        "ES256",
        "EdDSA",
    )
    keys_url: SecureUrl | None = None  # with neither of these two, the keys are found by discovery
    keys_file: FilePath | None = None
    through_peers: bool = False  # fetch them as a call, for an ingress that has no other way out

    @model_validator(mode="after")
    def _one_source_of_keys(self) -> Self:
        if self.keys_url and self.keys_file:
            raise ValueError("give `keys_url` or `keys_file`, not both")
        if not self.keys_url and not self.keys_file:
            secure_url(self.issuer)
        return self


class Users(Section):
    issuers: tuple[Issuer, ...] = ()
    headers: Annotated[tuple[HeaderName, ...], BeforeValidator(_as_a_list)] = ("Authorization",)

    @field_validator("issuers")
    @classmethod
    def _each_once(cls, issuers: tuple[Issuer, ...]) -> tuple[Issuer, ...]:
        if len({each.issuer for each in issuers}) < len(issuers):
            raise ValueError("an issuer is given twice; give it once, with a list as its `audience`")
        return issuers
