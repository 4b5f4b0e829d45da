"""The files in cloud-init/ work as they stand."""

import pytest

from .harness.verdicts import assert_success
from .harness.wheels import CHECKOUT

FORMS = sorted(file for file in (CHECKOUT / "cloud-init").iterdir() if file.name != "README.md")


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_form_of_userdata_runs_its_steps(machine, aws, form):
    if form.name == "script.sh":
        machine.configure('steps: [{file: /etc/motd, content: "Welcome to {{ instance.id }}\\n"}]')
    machine.boot(form.read_bytes())

    assert_success(machine, aws)
    assert machine.read("/etc/motd") == f"Welcome to {aws.instance.id}\n"
