#!/bin/sh
# Rehearses a good boot, then a failing one. It needs no root, and changes only a temporary folder.
set -eu
demo=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM

tar -czf "$work/app.tar.gz" -C "$demo" app

boot() {
  bootstrap-agent rehearse "$demo/config.yaml" --execute --var "home=$work/$1" --tag Stage=demo \
    --s3 "$demo/s3" --object "s3://demo-releases/app.tar.gz=$work/app.tar.gz" \
    --secret "demo/db={\"password\": \"$2\"}"
}

printf '\n=== 1. A good boot ===\n\n'
boot good correct-horse

printf '\n=== 2. A failing boot: the secret holds an old password ===\n\n'
code=0
boot failing battery-staple || code=$?
if [ "$code" -ne 1 ]; then
  echo "The second boot should have exited 1, not $code." >&2
  exit 1
fi

printf '\nThe first boot went into service. The second was abandoned, and its stack was told.\n'
printf 'Now try your own: %s rehearse CONFIG\n' "$(command -v bootstrap-agent)"
