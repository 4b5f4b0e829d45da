"""What is masked in a text, and what is left alone."""

import base64
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.redaction import MaskedStream, Secrets
from agent.redaction.names import is_secret_name, mask_script
from agent.terminal import printable


def streamed(secrets, text, size):
    stream = MaskedStream(secrets)
    data = text.encode()
    shown = b""
    for start in range(0, len(data), size):
        shown += stream.feed(data[start : start + size])
    shown += stream.feed(b"", last=True)
    return shown.decode()


def knowing(*values):
    secrets = Secrets()
    for value in values:
        secrets.add(value)
    return secrets


@given(
    secrets=st.lists(st.text("ab\né", min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=3),
    parts=st.lists(st.text("ab\né-", max_size=6) | st.integers(0, 2) | st.just(" ?sig=xyz "), max_size=10),
    size=st.integers(1, 7),
)
def test_masking_does_not_depend_on_how_the_output_is_cut_up(secrets, parts, size):
    known = knowing(*secrets)
    text = "".join(secrets[part % len(secrets)] if isinstance(part, int) else part for part in parts)

    shown = streamed(known, text, size)

    assert shown == known.mask(text)
    assert not any(secret.strip() in shown for secret in [*secrets, "xyz"])
    assert shown.count("-") == text.count("-")


@given(secret=st.text(min_size=8, max_size=150).map(str.strip), before=st.integers(0, 120), size=st.integers(1, 90))
def test_a_secret_inside_wrapped_base64_leaves_only_the_text_around_it(secret, before, size):
    text = base64.encodebytes(b"\1" * before + secret.encode() + b"\n").decode()

    shown = streamed(knowing(secret), text, size)

    around = (before + 1) * 4 // 3 + 4
    assert len(shown.replace("\n", "").replace("*", "").rstrip("=")) <= around or len(secret) < 8


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_colour_codes_inside_a_secret_do_not_save_it(size):
    as_grep_shows_it = "one hun\x1b[01;31m\x1b[Kter\x1b[m\x1b[K2 two\n"
    assert printable(streamed(knowing("hunter2"), as_grep_shows_it, size)) == "one *** two\n"


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("dial postgres://app:p@ss@db:5432/x\n", "dial postgres://app:***@db:5432/x\n"),
        ("redis://:pw@cache\n", "redis://:***@cache\n"),
        ("> Authorization: Basic YXBwOnB3\r\n", "> Authorization: Basic ***\r\n"),
        ("+ TOKEN=AQAEAx9\n+ join AQAEAx9 now\n", "+ TOKEN=***\n+ join *** now\n"),
        ("<13>Jan  1 user-data: + DB_PASS=abc\n", "<13>Jan  1 user-data: + DB_PASS=***\n"),
        ("+ PASSWORD=as dash has it\nok\n", "+ PASSWORD=***\nok\n"),
        ("+ PRIVATE_KEY='first\nit'\\''s\nlast'\nok\n", "+ PRIVATE_KEY='***'\nok\n"),
        ("+ join '--password=a b' --to db\n", "+ join '--password=***' --to db\n"),
        ("+ curl -H 'X-Vault-Token: s.123' http://x\n", "+ curl -H 'X-Vault-Token: ***' http://x\n"),
        ('+ DB=\'{"user": "app", "password": "pw12"}\'\npw12\n', '+ DB=\'{"user": "app", "password": "***"}\'\n***\n'),
        ("++ aws ssm --with-decryption\n+ X=v4lue\n+ Y=other\n", "++ aws ssm --with-decryption\n+ X=***\n+ Y=other\n"),
        ("HOME=/root\nAPI_KEY=k-123\n", "HOME=/root\nAPI_KEY=***\n"),
    ],
)
def test_output_that_says_what_is_secret_is_masked(text, shown, size):
    assert streamed(Secrets(), text, size) == shown


@pytest.mark.parametrize(
    "text",
    [
        "+ yum install -y ngnix\n+ REGION=us-east-1\n+ KEY=releases/app.tgz\n",
        "+ PASSWORD_FILE=pw.txt\n+ NEEDS_TOKEN=true\n+ TLS_PRIVATE_KEY=/etc/tls.key\n+ TOKEN=\n",
        "FATAL: password authentication failed\ninvalid token: expired\ncannot read prod/db-password: AccessDenied\n",
        "http://db:5432/a@b git@host:repo ssh://git@host:22/repo\n",
    ],
)
def test_output_that_explains_a_failure_is_left_alone(text):
    assert streamed(Secrets(), text, 7) == text


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize("value", ["plain-Zq81", 'it\'s "Zq81" $x', "one Zq81\ntwo Zq81\n\nZq81", "Zq81\té"])
def test_what_a_real_shell_traces_is_masked_in_its_later_uses_too(shell, value, tmp_path):
    if shell == "sh" and "\n" in value:
        value = value.replace("\n", " ")  # dash does not show where a value of several lines ends.
    (tmp_path / "value").write_text(value)
    script = 'export TOKEN="$(cat value)"; SECRET=$(cat value); : "$TOKEN" "--with=$SECRET" visible'
    trace = subprocess.run([shell, "-xc", script], cwd=tmp_path, capture_output=True, text=True, env={}).stderr

    shown = Secrets().mask(trace)

    assert "Zq81" in trace
    assert "Zq81" not in shown
    assert "visible" in shown


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("join --password hunter2 --to db", "join --password *** --to db"),
        ("join --token=abc; next", "join --token=***; next"),
        ("PGPASSWORD='a $b' psql", "PGPASSWORD='***' psql"),
        ('keytool -storepass "a b" -list', 'keytool -storepass "***" -list'),
        ("curl -H 'Authorization: Bearer abc' x", "curl -H 'Authorization: Bearer ***' x"),
        ("""curl -d '{"apiKey": "abc"}' x""", """curl -d '{"apiKey": "***"}' x"""),
        ("psql postgres://app:pw@db/x", "psql postgres://app:***@db/x"),
        ("curl 'https://b/k?X-Amz-Signature=feed' x", "curl 'https://b/k?***' x"),
        ("db:\n  password: a#b1 # ours\n  user: app\n", "db:\n  password: *** # ours\n  user: app\n"),
        ("[client]\r\npassword  = abc\r\n", "[client]\r\npassword  = ***\r\n"),
        ('db.pass = "a b";', 'db.pass = "***";'),
        ("- api_key: 'abc'", "- api_key: '***'"),
    ],
)
def test_a_secret_that_a_script_writes_out_is_masked(script, shown):
    assert mask_script(script) == shown


@pytest.mark.parametrize(
    "script",
    [
        'join --password "$PASSWORD" --token=$(cat token) --secret `cat s`',
        "TOKEN=$(curl -s x) psql postgres://app:$PW@db",
        "docker login --password-stdin registry",
        "adduser --disabled-password app",
        "psql --no-password app; mysql --password --batch",
        "aws secretsmanager get-secret-value --secret-id db",
        "kubectl create secret generic app",
        'grep -q "^password=" file; echo "token: expired"',
        "token = read_token()\npassword = os.environ['A']\nsecret: ${SECRET}\nprivate_key: |\ntoken: not yet here",
    ],
)
def test_a_script_with_no_secret_written_out_keeps_its_text(script):
    assert mask_script(script) == script


def test_only_the_end_of_a_name_makes_it_a_secrets():
    secret = ["PGPASSWORD", "MYSQL_PWD", "--api-key", "AWS_SECRET_ACCESS_KEY", "clientSecret", "SECRET_KEY_BASE"]
    plain = ["PWD", "OLDPWD", "KEY", "SORT_KEY", "bypass", "TOKEN_URL", "--password-file", "DATABASE"]
    assert [name for name in secret + plain if is_secret_name(name)] == secret


@pytest.mark.parametrize(
    ("value", "is_secret"),
    [
        ("/usr/lib/postgresql/15/bin", False),
        ("/var/lib/postgres/data", False),
        ("guessed-1234", False),
        ("postgres", True),
        ("-pZq81-x9/and more", True),
        ({"nested": ["WnE4MS14OQ=="]}, True),
        ("https://bucket.example/key?X-Amz-Signature=feed", True),
    ],
)
def test_a_value_holds_a_secret_only_if_that_is_no_chance_and_no_guess(value, is_secret):
    secrets = knowing("postgres", "Zq81-x9")
    secrets.hide_named({"TOKEN": "guessed-1234"})
    assert secrets.is_in(value) == is_secret
