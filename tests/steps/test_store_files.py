"""The copy of an instance store's files. A plain directory stands for the store: tests/power has real disks."""

import json
import shutil
import subprocess

import pytest
from lifecycle.phases import ABANDONED, LAUNCH_HOOK, LAUNCHED, wait_until_settled

from agent.deadline import Deadline
from agent.errors import AgentError, Stopped
from agent.provision.store_files import StoreFiles
from agent.provision.tools import Tools
from agent.tools.simulator import Fault


def run_tool(argv, *, env, output):
    return subprocess.run(argv, check=False).returncode


TOOLS = Tools(None, Deadline(), print, run_tool, print)


@pytest.fixture
def store(tmp_path):
    point = tmp_path / "store"
    (point / "lost+found").mkdir(parents=True)
    (point / "cache").mkdir()
    (point / "swap").write_text("swap")
    return StoreFiles(str(point), directories=[str(point / "cache")], swap_files=[str(point / "swap")])


@pytest.fixture
def model(store, tmp_path):
    """A file on the store, of which there is a copy."""
    path = tmp_path / "store/cache/model"
    path.write_text("weights")
    path.chmod(0o640)
    store.copy_to(tmp_path / "copy.tar", TOOLS)
    return path


def test_what_the_recipe_builds_needs_no_copy(store):
    assert store.first() == ""


def test_a_wiped_store_gets_its_files_back_but_not_its_swap(store, model, tmp_path):
    model.unlink()
    (tmp_path / "store/swap").unlink()

    assert store.put_back(tmp_path / "copy.tar", TOOLS)
    assert model.read_text() == "weights"
    assert model.stat().st_mode & 0o777 == 0o640
    assert not (tmp_path / "store/swap").exists()


def test_a_store_that_survived_a_reboot_is_left_as_it_is(store, model, tmp_path):
    model.write_text("newer")

    assert not store.put_back(tmp_path / "copy.tar", TOOLS)
    assert model.read_text() == "newer"


def test_putting_back_is_finished_after_it_was_cut_off(store, model, tmp_path):
    def write_half(argv, *, env, output):
        model.write_text("wei")
        return -9

    model.unlink()
    with pytest.raises(AgentError):
        store.put_back(tmp_path / "copy.tar", TOOLS._replace(run=write_half))

    assert store.put_back(tmp_path / "copy.tar", TOOLS)
    assert model.read_text() == "weights"


def test_files_that_the_root_volume_has_no_room_for_are_refused(store, model, tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)

    with pytest.raises(AgentError, match="the root volume can spare 0 MiB"):
        store.copy_to(tmp_path / "copy.tar", TOOLS)


def test_a_copy_that_runs_out_of_time_leaves_nothing_on_the_root_volume(store, tmp_path):
    def run_out_of_time(argv, *, env, output):
        raise Stopped("timeout", "ran out of time")

    with pytest.raises(Stopped):
        store.copy_to(tmp_path / "copy.tar", TOOLS._replace(run=run_out_of_time))

    assert not (tmp_path / "copy.tar").exists()


def copies(host):
    return list(host.state.rglob("*.tar"))


def launch_with_a_file_on_the_store(host, aws, pool, *, into_service=False, name="model"):
    """The step writes the recipe that a `mount` step would."""
    aws.add_group(hooks=[LAUNCH_HOOK], warm_pool=None if into_service else pool)
    aws.group.pool_state = pool
    aws.group.reuse = into_service
    recipe = {f"mount {host.work}/store": {"wanted": {"source": "instance-store"}, "disks": 1}}
    steps = [
        {"file": str(host.state / "instance-store.json"), "content": json.dumps(recipe, indent=1)},
        {"run": "mkdir $WORK/store; echo weights > $WORK/store/$NAME", "env": {"NAME": name}},
    ]
    return host.run({"steps": steps})


@pytest.mark.parametrize(("pool", "modes"), [("Stopped", [0o600]), ("Running", [])])
def test_a_launch_keeps_a_private_copy_only_for_a_pool_that_stops_the_instance(host, aws, pool, modes):
    launch_with_a_file_on_the_store(host, aws, pool)

    assert aws.group.results == [LAUNCHED]
    assert [copy.stat().st_mode & 0o777 for copy in copies(host)] == modes


def test_a_launch_into_a_hibernated_pool_says_why_its_files_cannot_be_kept(host, aws):
    launch_with_a_file_on_the_store(host, aws, "Hibernated")

    assert aws.group.results == [ABANDONED]
    assert f"such as {host.work}/store/model" in host.published()["reason"]["message"]


def test_the_storage_unit_puts_the_files_back_after_a_stop(host, aws):
    launch_with_a_file_on_the_store(host, aws, "Stopped")
    host.cut_power()
    (host.work / "store/model").unlink()
    # There is no disk to mount here, so that part of the recipe is taken out.
    recipe_path = host.state / "instance-store.json"
    recipe = json.loads(recipe_path.read_text())
    del recipe[f"mount {host.work}/store"]
    recipe_path.write_text(json.dumps(recipe))

    assert host.agent("_storage").code == 0
    assert host.lines("store/model") == ["weights"]


@pytest.mark.parametrize(
    ("pool", "fault", "count", "warns"),
    [
        ("Running", None, 0, False),
        ("Hibernated", None, 0, True),
        ("Stopped", "deny", 1, False),
        (None, "throttle", 0, True),
    ],
)
def test_a_launch_into_service_copies_only_if_a_scale_in_can_stop_it(host, aws, pool, fault, count, warns):
    if fault:
        aws.inject(Fault(fault, "autoscaling", "DescribeAutoScalingGroups"))

    launch_with_a_file_on_the_store(host, aws, pool, into_service=True)

    status = host.published()
    assert status["state"] == "succeeded"
    assert len(copies(host)) == count
    assert ("instance store" in " ".join(status["warnings"])) is warns


def test_the_warning_masks_a_secret_in_the_name_of_a_file(host, aws):
    aws.secrets.put("licence", "k7Qp2vXw9LmZ")

    launch_with_a_file_on_the_store(host, aws, "Hibernated", into_service=True, name="{{ secret('licence') }}.key")

    [warning] = host.published()["warnings"]
    assert f"such as {host.work}/store/***.key" in warning


@pytest.mark.parametrize(("may_return", "count"), [(False, 0), (True, 1)])
def test_the_copy_outlasts_the_stay_in_the_pool_only_if_the_instance_may_return(host, aws, may_return, count):
    launch_with_a_file_on_the_store(host, aws, "Stopped")
    aws.group.reuse = may_return

    aws.group.leave_warm_pool()
    host.nudge_watcher()

    assert wait_until_settled(host, "on_service")["state"] == "succeeded"
    assert len(copies(host)) == count
