#!/bin/sh
# For an image without the agent. Until the last line nothing can signal, so a failure powers the instance off.
set -eu
wheelhouse=https://downloads.example.com/wheelhouse.tar.gz # or s3://BUCKET/KEY, where the image has the AWS CLI
sha256=DIGEST                                              # as `make wheelhouse` printed it
config=s3://BUCKET/web/FINGERPRINT.yaml
on_failure=poweroff # or keep, to log in and look
flags=''            # for `run`. Put --report-only here and not in the last line, so that nothing is powered off

case $flags in
    *--report-only*) on_failure=keep ;;
esac

# A group replaces an instance that is off, whether or not it has a launch hook.
give_up() {
    echo "bootstrap-agent was not started; on_failure is $on_failure" >&2
    [ "$on_failure" != keep ] || return 0
    # An instance that is started again must try again, and not come up with nothing done.
    rm -f /var/lib/cloud/instance/sem/config_scripts_user
    systemctl start --no-block --job-mode=replace-irreversibly poweroff.target
}
trap give_up EXIT

download() {
    case $1 in
        s3://*) timeout 30 aws s3 cp --only-show-errors "$1" "$2" ;;
        *) timeout 30 python3 -c 'import sys, urllib.request as web; web.urlretrieve(*sys.argv[1:])' "$1" "$2" ;;
    esac
}

work=$(mktemp -d)
# The network and a new role can both be late. At worst this takes three minutes of the hook's timeout.
for pause in 2 4 8 16 none; do
    download "$wheelhouse" "$work/archive" && break
    [ "$pause" != none ] || { echo "cannot download the wheelhouse" >&2 && exit 1; }
    sleep "$pause"
done
echo "$sha256  $work/archive" | sha256sum --check --strict
python3 -m tarfile --extract "$work/archive" "$work" # cloud-init needs Python, but not tar or curl
sh "$work/wheelhouse/install.sh"
rm -r "$work"
# shellcheck disable=SC2086 # The flags are several words.
exec /usr/local/bin/bootstrap-agent run "$config" $flags
