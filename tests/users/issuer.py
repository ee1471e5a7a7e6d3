"""An OpenID Connect issuer that signs whatever a test asks of it."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

AUDIENCE = "api://notes"


class Issuer:
    """Its keys are in a file, and also at the usual URLs for a raw server that `answer`s with it."""

    def __init__(self, folder, name="https://issuer.invalid/tenant/v2.0"):
        self.name, self.keys, self._file = name, {}, folder / "keys.json"
        self.settings = {"issuer": name, "audience": AUDIENCE, "keys_file": self._file}
        self.add_key("first")

    def add_key(self, kid, key=None, algorithm="ES256"):
        self.keys[kid] = key or ec.generate_private_key(ec.SECP256R1()), algorithm
        self._file.write_text(json.dumps(self.key_set))

    @property
    def key_set(self):
        return {
            "keys": [
                {**jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True), "kid": kid}
                for kid, (key, algorithm) in self.keys.items()
            ]
        }

    def claims(self, sub, **claims):
        claims = {"iss": self.name, "aud": AUDIENCE, "sub": sub, "exp": int(time.time()) + 3600, **claims}
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, sub, kid="first", **claims):
        return jwt.PyJWS().encode(
            json.dumps(self.claims(sub, **claims)).encode(), *self.keys[kid], {"kid": kid}
        )

    def document(self, url):
        is_discovery = url.endswith("/.well-known/openid-configuration")
        return {"issuer": self.name, "jwks_uri": f"{self.name}/keys"} if is_discovery else self.key_set

    def answer(self, exchange):
        exchange.reply(self.document(exchange.request.target))
