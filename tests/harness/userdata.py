"""Writes userdata in the forms that cloud-init takes."""

import json

LINE = "bootstrap-agent run --after-cloud-init"


def script(*lines):
    return "\n".join(["#!/bin/bash", *lines, ""])


def cloud_config(**keys):
    return f"#cloud-config\n{json.dumps(keys)}\n"


def multipart(*parts):
    """A part is a script or a cloud-config; or a type, a text, and perhaps words for its Content-Disposition."""
    lines = ['Content-Type: multipart/mixed; boundary="==B=="', "MIME-Version: 1.0", ""]
    for part in parts:
        if isinstance(part, str):
            content_type = "text/x-shellscript" if part.startswith("#!") else "text/cloud-config"
            part = (content_type, part)
        content_type, text, *disposition = part
        lines += ["--==B==", f"Content-Type: {content_type}"]
        lines += [f"Content-Disposition: attachment; {words}" for words in disposition]
        lines += ["", text]
    return "\n".join([*lines, "--==B==--", ""])
