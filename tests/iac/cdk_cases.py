"""The groups and the settings that both constructs are synthesised with. apps/synthesise.* build each of them."""

import json

HELD = 'until [ -e "$WORK/released" ]; do sleep 0.05; done; exit "$(cat "$WORK/code")"'
CONFIGS = {
    "held.yaml": json.dumps({"deadline": "10m", "steps": [{"run": HELD, "env": {"STAGE": "{{ ssm('/web/stage') }}"}}]}),
    "older.yaml": json.dumps({"steps": [{"run": "true"}]}),
    "partial.yaml": json.dumps({"include": ["common.yaml"], "steps": []}),
}
LATER = ["set -eu", "start-app"]
AWKWARD_FLAGS = ["--ready", "http://127.0.0.1/up?a=1&b='$x y'"]

# In each of these, the group's script is added after the construct.
SHAPES = {
    "launch-configuration": {"later": LATER},
    "generated-template": {
        "later": LATER,
        "context": {"@aws-cdk/aws-autoscaling:generateLaunchTemplateInsteadOfLaunchConfig": True},
    },
    "own-template": {"later": LATER, "template": "own"},
    "mixed-instances": {"later": LATER, "template": "mixed"},
    "custom-script": {"later": LATER, "script": "#!/bin/bash"},
}
ACCEPTED = {
    **SHAPES,
    "multipart": {"multipart": True, "later": LATER},
    "flags": {"flags": AWKWARD_FLAGS},
    "own-signals": {"signals": 1},
    "rolling": {"update": "rolling"},
    "rolling-full": {"update": "rolling", "min": 4},
    "rolling-from-none": {"update": "rolling", "min": 0},
    "rolling-keeps-none": {"update": "rolling", "min": 1, "max": 1, "kept": 0},
    "rolling-spot": {"update": "rolling", "spot_price": "0.01"},
    "config": {"config": "held.yaml", "template": "own", "minutes": 15},
    "config-older": {"config": "older.yaml", "template": "own"},
    "config-elsewhere": {"config": "older.yaml", "template": "own", "stack_name": "web-test"},
    "config-observed": {"config": "held.yaml", "template": "own", "stage": "observe"},
    "config-replacing": {"config": "older.yaml", "update": "replacing"},
}
# Each has what its error must say.
REFUSED = {
    "stage": ({"stage": "on"}, "observe, enforce or hook"),
    "report-only": ({"flags": ["--report-only"]}, "set stage in place of --report-only"),
    "evidence": ({"evidence": "acme-logs"}, "s3://BUCKET/PREFIX/"),
    "timeout": ({"minutes": 61}, "an hour at most"),
    "cloud-config": ({"script": "#cloud-config\nruncmd: []"}, "MultipartUserData"),
    "python-script": ({"script": "#!/usr/bin/env python3\npass"}, "MultipartUserData"),
    "own-line": ({"later": ["bootstrap-agent run --after-cloud-init"]}, "already calls"),
    "twice": ({"twice": True}, "has a Bootstrap already"),
    "two-templates": ({"template": "two"}, "one launch template"),
    "no-room": ({"update": "rolling", "min": 1, "max": 1}, "might keep no instance in service"),
    "config-partial": ({"config": "partial.yaml"}, r"(?s)no policy for partial\.yaml.*common\.yaml"),
    "config-then-userdata": ({"config": "older.yaml", "later": LATER}, "would never run"),
}
CASES = {**ACCEPTED, **{name: given for name, (given, _) in REFUSED.items()}}
