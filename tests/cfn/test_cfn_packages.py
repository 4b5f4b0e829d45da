"""cfn-init installs `packages`. A script stands in for every package manager."""

import re

import pytest
from harness.cfn import metadata_file
from init_support import action_of, init_steps

from agent.cfn.packages import keys_of
from agent.errors import AgentError

# The script notes each change, and knows of one package and one gem that are there already.
FAKE_MANAGER = """#!/bin/sh
case "${0##*/} $*" in
  "rpm --query --all"*) echo "there noarch 0:1-1"; cat "$WORK/installed" ;;
  "rpm --query "*--package*) cat "$(echo "$*" | sed 's/.* //')" ;;
  "rpm --upgrade --nosignature -- "*old.rpm)
     echo "package a-2 (which is newer than a-1) is already installed"; exit 2 ;;
  "rpm --query "*"--whatprovides webserver") grep "^web " "$WORK/installed" ;;
  "rpm --query there" | "gem list --installed ^there$") ;;
  "rpm --query"* | "gem list"*) exit 1 ;;
  *) echo "${0##*/} $*" >> "$WORK/order"
     case $0 in *rpm) echo "agent noarch 0:2-1" ;; *dnf) echo "web noarch 0:1.10-1" ;; esac >> "$WORK/installed" ;;
esac
"""


@pytest.fixture
def managers(offline):
    for name in ("rpm", "dnf", "zypper", "pip3", "gem"):
        (offline.work / name).write_text(FAKE_MANAGER)
        (offline.work / name).chmod(0o755)
    (offline.work / "installed").touch()


def test_what_each_package_manager_is_asked(offline, web, managers):
    web.pages["http://vendor.test/latest"] = [(200, b"rpm", {})]
    packages = {
        "rubygems": {"there": [], "rake": ["1", "2"]},
        "python": {"b": "", "a": ["1.0"], "label": "https://vendor.test/c.tgz"},
        "zypper": {"there": "", "z": "3"},
        "yum": {"web": ["1.9", "1.10"], "there": [], "db": ""},
        "rpm": {"label": "http://vendor.test/latest"},
    }
    path = metadata_file(offline, {"config": {"packages": packages}})

    result = offline.agent("cfn-init", path, env={**web.env, "PATH": f"{offline.work}:{offline.env['PATH']}"})

    assert result.code == 0, result.output
    assert [re.sub(r" --setopt\S+|\S+/(?=0.rpm)", "", line) for line in offline.lines("order")] == [
        "rpm --upgrade --nosignature -- 0.rpm",
        "dnf -y install web-1.10 db",
        "zypper --non-interactive install --oldpackage z=3",
        "pip3 install b a==1.0 https://vendor.test/c.tgz",
        "gem install --no-document rake --version 1",
        "gem install --no-document rake --version 2",
    ]
    assert all(step["changed"] for step in init_steps(offline).values())


@pytest.mark.parametrize("key", ["web", "web-1.10", "web-1.10-1.noarch", "web.noarch", "web:amd64", "we*", "@tools"])
def test_a_key_stands_for_its_package_however_it_names_it(key):
    assert keys_of({"web", "libweb"}, [key, "web-devel", "webb", "web.py", "db-1.10"]) == {key}
    assert keys_of(set(), [key]) == set()


def test_services_are_told_the_keys_that_changed(context, managers):
    assert action_of({"packages": {"yum": {"web.noarch": [], "webserver": [], "there": []}}}).change(context)
    assert list(context.captured.values()) == ["web.noarch\nwebserver"]


def test_an_rpm_that_is_installed_is_passed_over(offline, context, managers):
    (offline.work / "there.rpm").write_text("there")
    action = action_of({"packages": {"rpm": {"a": f"{offline.work}/there.rpm"}}})

    assert not action.change(context)


def test_an_rpm_that_is_older_than_the_installed_one_fails(offline, context, managers):
    (offline.work / "old.rpm").write_text("a-1")
    action = action_of({"packages": {"rpm": {"a": f"{offline.work}/old.rpm"}}})

    with pytest.raises(AgentError, match="which is newer than a-1"):
        action.change(context)
