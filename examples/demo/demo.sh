#!/bin/sh
# Rehearses good boots and failing ones, and then looks at them as a fleet. It needs no root, and changes only a temporary folder.
set -eu
demo=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM

tar -czf "$work/app.tar.gz" -C "$demo" app

boot() { # boot NAME GROUP PASSWORD
  bootstrap-agent rehearse "$demo/config.yaml" --execute --var "home=$work/$1" --tag Stage=demo \
    --s3 "$demo/s3" --object "s3://demo-releases/app.tar.gz=$work/app.tar.gz" \
    --secret "demo/db={\"password\": \"$3\"}" \
    --tag "aws:autoscaling:groupName=$2" --keep-evidence "$work/evidence"
}

failing_boot() {
  code=0
  boot "$1" web-green battery-staple || code=$?
  if [ "$code" -ne 1 ]; then
    echo "That boot should have exited 1, not $code." >&2
    exit 1
  fi
}

printf '\n=== 1. A good boot ===\n\n'
boot good web-blue correct-horse

printf '\n=== 2. A failing boot: the secret holds an old password ===\n\n'
failing_boot failing
printf '\nThe first boot went into service. The second was abandoned, and its stack was told.\n'

printf '\n=== 3. One more fails. The instances are gone, and this is what they left ===\n\n'
failing_boot another >/dev/null
bootstrap-agent fleet "$work/evidence" --since 1h | grep -v '^next:'
printf 'Now try your own: %s rehearse CONFIG\n' "$(command -v bootstrap-agent)"
