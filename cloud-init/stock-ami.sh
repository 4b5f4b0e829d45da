#!/bin/sh
# For an image without the agent. Until the last line nothing can signal, so the launch hook must default to ABANDON.
set -eu
wheelhouse=https://downloads.example.com/wheelhouse.tar.gz # or s3://BUCKET/KEY, where the image has the AWS CLI
sha256=DIGEST                                              # as `make wheelhouse` printed it
config=s3://BUCKET/web/FINGERPRINT.yaml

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
exec /usr/local/bin/bootstrap-agent run "$config"
