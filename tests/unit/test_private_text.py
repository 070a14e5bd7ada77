"""Which parts of a private file give a credential away, and which line of a failure tells its cause."""

import pytest

import cortex_worker as cw


def learned_from(text):
    secrets = cw.Secrets()
    secrets.learn_private_text(text, "a secret")
    return secrets


@pytest.mark.parametrize(
    "text",
    [
        "DATABASE_URL=postgres://app:hunter2@db/app",
        '<add name="Db" connectionString="Server=db;User Id=app;Password=orchard;" />',
        "machine api.example.test login bob password orchard",
        "db.example.test:5432:app:bob:Summer2024!",
        "- name: DB_PASSWORD\n  value: orchard-lane",
        "password: <%= ENV['DB_PASSWORD'] || 'orchard-lane' %>",
        '"Key": "ThisIsMyVeryLongSigningPhrase"',
        "DB_PASSWORD_RO=orchard",
        "define('AUTH_SALT', 'put|a+long~phrase=here, with ]signs');",
        "SMTP_LOGIN=bob:Summer2024",
        "jwt_key: winter-is-coming",
    ],
)
def test_a_line_with_a_credential_is_known_again(text):
    assert learned_from(text).found_in(f"before\n{text}\nafter")


@pytest.mark.parametrize(
    "text",
    [
        "DB_COLLATION=utf8mb4_0900_ai_ci",
        "MODEL=all-MiniLM-L6-v2",
        'SECRET_KEY = os.environ["SECRET_KEY"]',
        "client = Client(api_key=api_key)",
        "password: Optional[str]",
        "token: str",
        "secret = base64.b64encode(data)",
        'TOKEN_FIELD_NAME = "access_token"',
        "MAX_TOKEN=4096",
        "SESSION_LENGTH=1h30m15s",
        "DB_PASSWORD=changeme",
        "DB_PASSWORD=",
    ],
)
def test_an_ordinary_line_is_not(text):
    assert learned_from(text).found_in(text) == []


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("ERROR    root:app.py:12 retrying\nFAILED tests/a.py::test_b - KeyError\n1 failed", "FAILED tests/a.py"),
        ("compiling\nerror[E0425]: cannot find value `x`\n" + "note\n" * 500 + "error: could not compile", "E0425"),
        ("npm error code ENOENT\nnpm error enoent Could not read package.json", "Could not read"),
        ("all is quiet\nthe last words", "the last words"),
    ],
)
def test_the_cause_is_the_most_telling_line(output, cause):
    assert cause in cw.cause_in(output)
