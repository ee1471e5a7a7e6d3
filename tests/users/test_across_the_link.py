"""Real guards, an issuer on loopback, and a server that must never see a user's token."""

import json

from tests.engine.dialogue import guard, rpc
from tests.harness import effects
from tests.harness.rpc import tool_call
from tests.harness.witness import Witness
from tests.users.issuer import AUDIENCE, Issuer

__all__ = ["guard"]

VERIFIED_ONLY = effects(
    rules=[{"id": "signed-in", "match": {"tool": "write"}, "when": "!user.verified", "decision": "deny"}]
)


def test_both_sides_verify_a_token_that_goes_no_further(lab):
    host, server = lab.raw(lambda exchange: issuer.answer(exchange)), Witness(lab)
    issuer = Issuer(lab.folder, host.origin)
    named = {"issuer": host.origin, "audience": AUDIENCE}
    pair = lab.pair(effects(read_only="allow"), egress_policy=VERIFIED_ONLY, users={"issuers": [named]})
    token = issuer.token("ann")

    def write(**headers):
        request = tool_call("write")
        with pair.client() as client:
            return client.post(server.url, json=request["json"], headers=request["headers"] | headers).text

    assert "signed-in" in write(
        **{"Npamp-User-Token": token[:-9], "Npamp-User": "ann", "baggage": "enduser.id=ann"}
    )
    assert server.arrived == []
    write(**{"Npamp-User-Token": token})
    assert len(server.arrived) == 1 and token not in repr([seen.headers for seen in server.raw.requests])
    for side in (pair.ingress, pair.egress):
        users = [(each["user"], each["user_verified"]) for each in side.decisions(tool="write")]
        assert users == [("ann", False), ("ann", True)]
        assert token[:-9] not in side.stderr + json.dumps(side.records())


async def test_an_ingress_can_fetch_keys_through_its_route(guard, tmp_path):
    issuer = Issuer(tmp_path)
    named = {
        "issuer": issuer.name,
        "audience": AUDIENCE,
        "keys_url": f"{issuer.name}/keys",
        "through_peers": True,
    }
    app = await guard(VERIFIED_ONLY, users={"issuers": [named], "headers": "X-Id-Token"})
    app.server.will_answer(issuer.key_set)
    await app.app_sends(rpc("ping"), headers=((b"x-id-token", issuer.token("ann").encode()),))
    assert [(each["method"], each.get("user")) for each in app.decisions()] == [
        ("GET", None),
        ("ping", "ann"),
    ]


def test_cases_and_the_command_line_name_a_user(lab):
    (lab.folder / "WARD.md").write_text(VERIFIED_ONLY)
    users = ["ann", {"id": "ann", "verified": True, "claims": {"roles": []}}, None]
    lines = [json.dumps({"tool": "write", "user": user}) for user in users]
    (lab.folder / "cases.jsonl").write_text("\r\n".join(lines))
    ran = lab.cli("test", "--cases", "cases.jsonl", "--json", "--user", '{"id": "bob", "verified": true}')
    assert [json.loads(line)["rule"] == "signed-in" for line in ran.stdout.splitlines()] == [
        True,
        False,
        False,
    ]
    assert "`user` must be" in lab.cli("test", "write", "--user", '{"name": "bob"}').stderr
    (lab.folder / "WARD.md").write_text(VERIFIED_ONLY.replace("user.verified", "user.verifed"))
    assert "did you mean `verified`?" in lab.cli("check").stderr
