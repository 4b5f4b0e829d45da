"""What the userdata alone shows: its parts, those that cloud-init does not run, and the lists that it drops."""

import base64
import gzip

import pytest
from harness.userdata import multipart

from agent.userdata.cloud_config import APPENDING_MERGE, lost_lists
from agent.userdata.parts import split_userdata
from agent.userdata.unrun import unrun_parts

SCRIPT = b"#!/bin/bash\necho hello\n"
NODE_CONFIG = "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\n"


def test_each_part_has_its_name_its_type_and_its_first_line():
    userdata = multipart("#cloud-config\nruncmd: [a]", ("text/plain", "#!/bin/sh\nb", 'filename="my dir/b.sh"'))

    parts = split_userdata(gzip.compress(userdata.encode()))

    assert [(part.name, part.type) for part in parts] == [
        ("part-001", "text/cloud-config"),
        ("mydir_b.sh", "text/x-shellscript"),
    ]
    assert [userdata.splitlines()[part.line - 1] for part in parts] == ["#cloud-config", "#!/bin/sh"]


def test_an_archive_is_split_into_its_entries():
    parts = split_userdata(b'#cloud-config-archive\n- "#!/bin/sh"\n- {content: "runcmd: [a]", filename: b}\n')
    assert [(part.name, part.type) for part in parts] == [
        ("part-001", "text/x-shellscript"),
        ("b", "text/cloud-config"),
    ]


def findings_of(userdata):
    data = userdata if isinstance(userdata, bytes) else userdata.encode()
    return list(unrun_parts(split_userdata(data)))


@pytest.mark.parametrize(
    ("userdata", "cause"),
    [
        (base64.b64encode(SCRIPT), "still in base64"),
        (base64.encodebytes(gzip.compress(SCRIPT * 40, mtime=0)), "still in base64"),
        (base64.b64encode(base64.b64encode(SCRIPT)), "still in base64"),
        (b"\xef\xbb\xbf" + SCRIPT, "byte-order mark"),
        ("#cloud-config\nruncmd: [a]\n".encode("utf-16"), "byte-order mark"),
        (gzip.compress(SCRIPT, mtime=0)[:-10], "gzip is damaged"),
        (b"#!/bin/sh\necho caf\xe9\n", "not UTF-8"),
        ("# Licensed under the MIT licence\n\n#!/bin/bash\n", "first line"),
        ("#/bin/bash\necho\n", "first line"),
        ("# cloud-config\npackages: [a]\n", "first line"),
        ("---\n#cloud-config\npackages: [a]\n", "first line"),
        ("runcmd:\n  - a\n", "first line"),
        ("#cloud-config\nruncmd:\n  - a\n b: [\n", "not valid YAML at its line 4"),
        ("#cloud-config\n- a\n", "not a YAML mapping"),
        ("#cloud-config-archive\na: b\n", "must be a YAML list"),
        (multipart("#!/bin/sh").replace("MIME-Version: 1.0\n", ""), "MIME header"),
        (multipart("#!/bin/sh").replace('boundary="', 'boundary="other'), "never comes"),
        (multipart(("application/x-sh", "#!/bin/sh")), "its type is application/x-sh"),
        (multipart(*[("text/x-shellscript", f"#!/bin/sh\n{n}", 'filename="a"') for n in "12"]), "two scripts"),
    ],
)
def test_a_part_that_is_meant_to_run_and_does_not_is_a_failure(userdata, cause):
    [finding] = findings_of(userdata)
    assert finding.is_failure
    assert cause in finding.message


@pytest.mark.parametrize(
    "userdata",
    [
        "touch /x\n",
        '{"role": "web"}',
        "cm9sZT13ZWI=",
        "# settings\nrole=web\n",
        b"\xef\xbb\xbfrole=web\n",
        multipart("#!/bin/sh", ("application/json", "{}")),
    ],
)
def test_a_part_that_may_be_data_is_a_warning(userdata):
    [finding] = findings_of(userdata)
    assert not finding.is_failure


@pytest.mark.parametrize(
    "userdata",
    [
        "",
        SCRIPT,
        gzip.compress(SCRIPT, mtime=0),
        "#!/bin/bash\r\necho\r\n",
        "#!/bin/sh\nsendmail root <<END\nMIME-Version: 1.0\nEND\n",
        "#cloud-config\n# nothing yet\n",
        "## template: jinja\n#cloud-config\nhostname: {{ v1.instance_id }}: [\n",
        NODE_CONFIG,
        multipart("#!/bin/sh", ("application/node.eks.aws", NODE_CONFIG)),
        multipart(("text/part-handler", "#part-handler"), ("text/x-own", "#!/bin/sh")),
    ],
)
def test_nothing_is_said_of_userdata_that_is_all_used(userdata):
    assert findings_of(userdata) == []


@pytest.mark.parametrize(
    ("merge_how", "lost"),
    [
        ("", "part-001"),
        (f'merge_how: "{APPENDING_MERGE}"', ""),
        ("merge_how: [{name: list, settings: [append]}, {name: dict, settings: [no_replace, recurse_list]}]", ""),
        ('merge_how: "list(append)+dict(replace,recurse_list)"', "part-001"),
        ('merge_how: "list(append)+dict()"', "part-002"),
    ],
)
def test_which_of_two_lists_is_lost(merge_how, lost):
    userdata = multipart("#cloud-config\nruncmd: [a]", f"#cloud-config\nruncmd: [b]\n{merge_how}")
    messages = [finding.message for finding in lost_lists(split_userdata(userdata.encode()))]
    expected = [f"cloud-init drops the runcmd of {lost}"] if lost else []
    assert [message.split(",")[0] for message in messages] == expected
