"""`edit` on Debian's own sshd_config, judged by what `sshd -T` makes of it for each user."""

import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from harness.one_run import outcomes

SEEDS = range(2 * int(os.environ.get("PEER_SEEDS", "1")))
CASES = 25  # Each run of the agent takes this many.
UNPACKED = Path(__file__).parents[2] / ".cache/sshd"
USERS = ["ann", "bob", "eve"]
NOBODY = 65534
# In Debian's file the first is set, the last two are absent, and the rest are comments.
SETTINGS = {
    "X11Forwarding": ["yes", "no"],
    "PasswordAuthentication": ["yes", "no"],
    "AllowTcpForwarding": ["yes", "no", "local"],
    "MaxAuthTries": ["2", "3", "9"],
    "AllowUsers": ["admin", "deploy"],
    "PermitOpen": ["none", "any"],
}


@pytest.fixture
def place():
    """sshd runs as nobody, since as root even -T wants an account and a directory of its own. Nobody can read this."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)
        for file in [UNPACKED / "usr/sbin/sshd", *UNPACKED.glob("**/libwrap.so.0")]:
            shutil.copy(file, top)
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
        (top / "key").write_bytes(Ed25519PrivateKey.generate().private_bytes(*form))
        (top / "key").chmod(0o600)
        if os.geteuid() == 0:
            os.chown(top / "key", NOBODY, NOBODY)
        yield top


def effective(place, config, user):
    command = [place / "sshd", "-T", "-f", config, "-h", place / "key", "-C", f"user={user},host=h,addr=192.0.2.1"]
    as_whom = {"user": NOBODY, "group": NOBODY} if os.geteuid() == 0 else {}
    done = subprocess.run(command, env={"LD_LIBRARY_PATH": str(place)}, capture_output=True, text=True, **as_whom)
    assert done.returncode == 0, done.stderr
    settings = {}
    for line in done.stdout.splitlines():
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword, []).append(value)
    return settings


def test_the_manuals_example_wins_over_a_drop_in_that_disagrees(offline, place):
    config = place / "sshd_config"
    config.write_text((UNPACKED / "usr/share/openssh/sshd_config").read_text().replace("/etc/ssh/", f"{place}/"))
    (place / "sshd_config.d").mkdir()
    (place / "sshd_config.d/50-cloud-init.conf").write_text("PasswordAuthentication yes\nMaxAuthTries 2\n")
    manual = (Path(__file__).parents[2] / "docs/files.md").read_text()
    example = yaml.safe_load(manual.partition("## Setting a line")[2].split("```")[1].removeprefix("yaml"))
    steps = [{**step, "edit": str(config)} for step in example["steps"] if step["edit"] == "/etc/ssh/sshd_config"]

    assert outcomes(offline, steps * 2) == [True, True, False, False]

    settings = effective(place, config, "ann")
    assert settings["passwordauthentication"] == ["no"]
    assert settings["maxauthtries"] == ["2"]
    assert settings["forcecommand"] == ["none"]
    assert effective(place, config, "backup")["forcecommand"] == ["internal-sftp"]


def with_blocks(rng, place):
    """Debian's file with some blocks after it, and the keywords that each user's block sets."""
    text = (UNPACKED / "usr/share/openssh/sshd_config").read_text().replace("/etc/ssh/", f"{place}/")
    blocks = {user: rng.sample(list(SETTINGS), rng.randint(0, 4)) for user in rng.sample(USERS[:2], rng.randint(0, 2))}
    for user, keywords in blocks.items():
        indent = rng.choice(["", "\t", "    "])
        text += rng.choice(["", "\n", f"\n# For {user}\n"])
        text += rng.choice(["Match User {}", "match user {}", "Match\tUser  {}  ", " Match User {} # why"]).format(user)
        text += "\n" + "".join(f"{indent}{keyword} {rng.choice(SETTINGS[keyword])}\n" for keyword in keywords)
    return text.rstrip("\n") if rng.random() < 0.2 else text, blocks


def an_edit(rng):
    """The step's options, its keyword and value, and the user whose block it is for."""
    keyword = rng.choice(list(SETTINGS))
    value = rng.choice(SETTINGS[keyword])
    user = rng.choice([None, None, None, *USERS])
    step = {"line": f"{keyword} {value}", "match": rf"^[#\s]*{keyword}\s"}
    is_absent = keyword in list(SETTINGS)[-2:]
    if user:
        step["section"] = f"Match User {user}"
    elif is_absent and rng.random() < 0.5:
        del step["match"]
    elif is_absent or rng.random() < 0.3:
        step["section"] = ""
    return step, keyword, value, user


@pytest.mark.parametrize("seed", SEEDS)
def test_an_edit_changes_one_setting_for_those_it_is_meant_for(offline, place, seed):
    cases = []
    steps = []
    for number in range(CASES):
        rng = random.Random(f"{seed} {number}")
        config = place / f"config-{number}"
        text, blocks = with_blocks(rng, place)
        step, keyword, value, meant_for = an_edit(rng)
        ends_with_empty_block = bool(blocks) and not list(blocks.values())[-1]
        if "match" not in step and ends_with_empty_block:  # An empty last block is not guessed at.
            step["section"] = ""
        config.write_text(text)
        config.chmod(0o644)
        expected = {user: effective(place, config, user) for user in USERS}
        for user in [meant_for] if meant_for else [user for user in USERS if keyword not in blocks.get(user, ())]:
            expected[user][keyword.lower()] = [value]
        cases.append((config, step, expected))
        steps.append({"edit": str(config), **step})

    results = outcomes(offline, steps * 2)

    assert results[CASES:] == [False] * CASES
    for config, step, expected in cases:
        assert {user: effective(place, config, user) for user in USERS} == expected, (step, config.read_text()[-400:])
