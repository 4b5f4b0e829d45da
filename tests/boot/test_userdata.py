"""The files in cloud-init/ work as they stand."""

import pytest

from .harness.debian import DEBIAN_12, DEBIAN_13
from .harness.verdicts import assert_success
from .harness.wheels import CHECKOUT

FOLDER = CHECKOUT / "cloud-init"
# stock-ami.sh has a test of its own.
FORMS = sorted({file.name for file in FOLDER.iterdir()} - {"README.md", "stock-ami.sh"})


@pytest.mark.parametrize(
    ("debian", "form"), [(DEBIAN_13 if form == "multipart.mime" else DEBIAN_12, form) for form in FORMS], ids=str
)
def test_each_form_of_userdata_works(machine, aws, form):
    if form == "script.sh":
        machine.configure('steps: [{file: /etc/motd, content: "Welcome to {{ instance.id }}\\n"}]')
    machine.boot((FOLDER / form).read_bytes())

    assert_success(machine, aws)
    assert machine.read("/etc/motd") == f"Welcome to {'guest' if form == 'one-line.sh' else aws.instance.id}\n"
