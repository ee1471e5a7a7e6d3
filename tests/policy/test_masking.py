import pytest

from npamp_guard.policy import mask_for_approver, mask_secrets


@pytest.mark.parametrize("mask", [mask_secrets, mask_for_approver])
@pytest.mark.parametrize(
    "text",
    [
        "curl -H 'Authorization: Bearer {}' https://a.example",
        '{{"Authorization": "Bearer {}"}}',
        "curl -u admin:{} https://a.example",
        "curl -H 'X-Api-Key: {}'",
        "password: {}",
        "https://a.example/?auth={}",
    ],
)
def test_a_secret_with_no_shape_is_known_by_its_place(mask, text):
    assert mask(text.format("opensesame")) == text.format("[MASKED]")


@pytest.mark.parametrize(
    "value",
    ["docker run -u 1000:1000 app", "the bearer of news", {"secret_name": "db", "secret_path": "/run/s"}],
)
def test_what_is_no_secret_stays(value):
    assert mask_secrets(value) == value


def test_only_an_approver_sees_whom_a_message_is_for():
    message = {"to": "bob@other.example", "body": "Card 4111 1111 1111 1111"}
    assert mask_secrets(message) == {"to": "[MASKED]", "body": "Card [MASKED]"}
    assert mask_for_approver(message) == {"to": "bob@other.example", "body": "Card [MASKED]"}
