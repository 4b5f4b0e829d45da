#!/bin/sh
# Installs, upgrades or removes bootstrap-agent. docs/image.md has the details.
set -eu
umask 022 # on a hardened image, `status` must still work without root

usage() {
    cat <<'END'
usage: install.sh [OPTION]... [SOURCE] [-- FLAGS OF `bootstrap-agent install`]
       install.sh --uninstall [--purge]

SOURCE is a wheelhouse, which needs no network, or the agent's wheel, whose
dependencies come from pip's index. By default it is the wheelhouse that holds this script.

  --python PATH    the interpreter, 3.9 or later (default: /usr/bin/python3)
  --prefix PATH    where it goes (default: /opt/bootstrap-agent)
  --bin-dir PATH   where the command is linked (default: /usr/local/bin)
  --os-packages    first get Python and its systemd binding with dnf or apt-get
  --uninstall      remove the program, its units and its links
  --purge          with --uninstall: the config, the state and the logs too

examples:
  sudo sh wheelhouse/install.sh --os-packages -- --require-run 10m
  sudo sh packaging/install.sh dist/bootstrap_agent-*.whl
END
}

fail() {
    printf 'install.sh: %s\nhint: %s\n' "$1" "$2" >&2
    exit "${3:-1}"
}

bad_usage() { fail "$1" "see install.sh --help" 2; }

check_prefix() {
    # It goes in a #! line, which has no quoting.
    case $prefix in
        *[!A-Za-z0-9/._+-]* | */. | */.. | */ | [!/]* | "") bad_usage "--prefix must be a whole path of letters, digits and ._+-" ;;
    esac
    case $bin_dir in [!/]* | "") bad_usage "--bin-dir must be a whole path" ;; esac
    if [ -e "$prefix" ] || [ -L "$prefix" ]; then
        case $(readlink "$prefix") in
            "$builds"/*) ;;
            *) fail "$prefix was not made by this installer" "move it away, or choose another --prefix" ;;
        esac
    fi
}

# A runner imports its modules as it goes, so it must not have them changed.
refuse_during_a_run() {
    [ -x "$agent" ] || return 0
    if "$agent" status --json 2>/dev/null | "$prefix/bin/python" -I -c '
import json, sys
status = json.load(sys.stdin)
runs = [status, status.get("rerun", {}), *status["phases"].values()]
sys.exit(not any(run.get("state") == "running" for run in runs))' 2>/dev/null; then
        fail "a run is in progress" "wait for it: bootstrap-agent status --wait"
    fi
}

has_systemd() { [ -d /run/systemd/system ] && [ -z "${BOOTSTRAP_AGENT_ROOT:-}" ]; }

install_os_packages() {
    if command -v dnf >/dev/null; then
        set -- dnf -q -y install
    elif command -v apt-get >/dev/null; then
        apt-get -qq update || : # the lists at hand may do
        set -- env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends
        [ -d "$source" ] || "$@" python3-venv
    else
        fail "--os-packages needs dnf or apt-get" "install Python 3.9 or later yourself, and leave the flag out"
    fi
    command -v "$python" >/dev/null || "$@" python3
    "$@" python3-systemd || echo "install.sh: going on without python3-systemd" >&2
}

# Sets `requirements`, the wheelhouse's list for this machine.
check_wheelhouse() {
    [ -f "$source/SHA256SUMS" ] ||
        fail "$source is not a wheelhouse" "build one with \`make wheelhouse\`, or name the agent's wheel"
    (cd "$source" && sha256sum --check --quiet --strict SHA256SUMS) ||
        fail "the wheelhouse $source is damaged" "copy it again"
    target=$("$python" -I -c 'import os, sys; print("%d.%d-%s" % (*sys.version_info[:2], os.uname().machine))')
    requirements=$source/requirements-$target.txt
    [ -f "$requirements" ] || fail "the wheelhouse has nothing for Python $target" \
        "choose another --python, or: make wheelhouse PYTHONS=${target%-*} MACHINES=${target#*-}"
}

fill_from_wheelhouse() {
    # The wheelhouse brings pip, because Debian and Ubuntu leave it out of Python.
    "$python" -I -m venv --without-pip "$build"
    pip=$(sed -n 's|^[0-9a-f]*  \(wheels/pip-.*\)|\1|p' "$source/SHA256SUMS")
    (cd "$source" && PIP_CONFIG_FILE=/dev/null "$build/bin/python" -I "$pip/pip" --isolated install --quiet \
        --no-compile --no-cache-dir --no-index --find-links wheels --require-hashes --no-deps -r "$requirements")
}

fill_from_index() {
    "$python" -I -m venv "$build" || fail "$python cannot make a virtual environment" "add --os-packages"
    "$build/bin/python" -I -m pip install --quiet --no-compile --no-cache-dir --disable-pip-version-check "$source"
}

# The `systemd` extra has no wheel. The distribution's build of it saves putting a compiler in the image.
add_journal_binding() {
    site=$("$1/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    if "$1/bin/python" -I -c 'import systemd.journal' 2>/dev/null; then
        return
    elif binding=$("$python" -I -c 'import systemd.journal; print(systemd.__path__[0])' 2>/dev/null); then
        ln -sfn "$binding" "$site/systemd"
    elif [ -d "$source" ] || ! "$1/bin/python" -I -m pip install --quiet --no-cache-dir systemd-python >/dev/null 2>&1; then
        echo "install.sh: no systemd binding for $python: the journal gets plain lines, not fields" >&2
    fi
}

# Many modules load only when a boot needs them, which is too late to find one broken.
check_imports() {
    "$1/bin/python" -I -c '
import agent, boto3, importlib, pkgutil
for module in pkgutil.walk_packages(agent.__path__, "agent."):
    if module.name != "agent.__main__":
        importlib.import_module(module.name)'
}

make_build() {
    build=$(mktemp -d "$builds/XXXXXXXX")
    chmod 755 "$build"
    if [ -d "$source" ]; then fill_from_wheelhouse; else fill_from_index; fi
    add_journal_binding "$build"
    "$build/bin/python" -I -m compileall -q -j 0 "$build/lib"
    check_imports "$build"
    # The units take the interpreter's path from this line, and must outlive this build.
    sed -i "1c#!$prefix/bin/python -I" "$build/bin/bootstrap-agent"
    [ ! -f "$0" ] || cp "$0" "$build/install.sh"
    echo "$inputs" >"$build/inputs"
    sync -f "$build"
}

point() { # point LINK TARGET, in one rename
    ln -sfn "$2" "$1.new"
    mv -fT "$1.new" "$1"
}

remove_unused_builds() {
    for each in "$builds"/????????; do
        [ "$each" = "$(readlink "$prefix")" ] || rm -rf "$each"
    done
}

undo() {
    trap - EXIT
    set +e
    if [ -z "$previous" ]; then
        remove_program
        echo "install.sh: failed; nothing was installed" >&2
    else
        if [ "$(readlink "$prefix")" != "$previous" ]; then
            point "$prefix" "$previous"
            "$agent" install >/dev/null # its own units again
        fi
        remove_unused_builds
        echo "install.sh: failed; the earlier install is as it was" >&2
    fi
    exit 1
}

install_program() {
    "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null ||
        fail "$python is not Python 3.9 or later" "name one with --python, or add --os-packages"
    [ ! -e "$link" ] || [ -L "$link" ] || fail "$link is another install's" "remove it, or choose another --bin-dir"
    inputs=""
    if [ -d "$source" ]; then
        check_wheelhouse
        inputs="$(command -v "$python") $(sha256sum <"$requirements")"
    fi
    previous=$(readlink "$prefix") || previous=""
    trap undo EXIT
    trap 'exit 1' HUP INT TERM
    mkdir -p "$builds" "$bin_dir"
    if [ -n "$inputs" ] && [ "$inputs" = "$(cat "$prefix/inputs" 2>/dev/null)" ] &&
        "$agent" --version >/dev/null 2>&1 && check_imports "$prefix" 2>/dev/null; then
        add_journal_binding "$prefix"
    else
        make_build
        refuse_during_a_run
        point "$prefix" "$build"
    fi
    "$agent" install "$@"
    point "$link" "$agent"
    sync -f "$builds"
    trap - EXIT
    if [ "$(readlink "$prefix")" != "$previous" ] && has_systemd; then
        # These two stay for good, and are still the old program.
        own_units | grep -Eo '(bootstrap-agent|cfn-hup)\.service$' | xargs -r systemctl try-restart --no-block
    fi
    remove_unused_builds
    echo "$("$agent" --version) is in $prefix"
}

# One that does not name this prefix is another install's.
own_units() {
    grep -lsF "\"$prefix/bin/" /etc/systemd/system/bootstrap-agent*.service /usr/lib/systemd/system/cfn-hup.service || :
}

remove_program() {
    units=$(own_units)
    for unit in $units; do
        name=${unit##*/}
        if has_systemd; then systemctl stop "$(echo "$name" | sed 's/@/@*/')"; fi
        rm -f "$unit" /etc/systemd/system/*.wants/"$name"
    done
    [ -z "$units" ] || rm -f /etc/needrestart/conf.d/bootstrap-agent.conf
    if [ -n "$units" ] && has_systemd; then systemctl daemon-reload; fi
    for each in "$bin_dir"/* /usr/local/bin/* /opt/aws/bin/*; do
        if [ -L "$each" ]; then
            case $(readlink "$each") in "$prefix"/*) rm -f "$each" ;; esac
        fi
    done
    rm -f "$prefix"
    rm -rf "$builds"
}

uninstall() {
    remove_program
    if [ -n "$purge" ]; then
        for parent in etc var/lib var/log run; do rm -rf "${BOOTSTRAP_AGENT_ROOT:-}/$parent/bootstrap-agent"; done
    fi
    echo "bootstrap-agent is not in $prefix any more"
}

python=/usr/bin/python3 prefix=/opt/bootstrap-agent bin_dir=/usr/local/bin
source="" os_packages="" removing="" purge=""
while [ $# -gt 0 ]; do
    case $1 in
        --python | --prefix | --bin-dir) [ $# -gt 1 ] || bad_usage "$1 needs a path" ;;
    esac
    case $1 in
        --python) python=$2 && shift ;;
        --prefix) prefix=${2%/} && shift ;;
        --bin-dir) bin_dir=$2 && shift ;;
        --os-packages) os_packages=yes ;;
        --uninstall) removing=yes ;;
        --purge) purge=yes ;;
        -h | --help) usage && exit ;;
        --) shift && break ;;
        -*) bad_usage "there is no option $1" ;;
        *) [ -z "$source" ] || bad_usage "name one source, not both $source and $1" && source=$1 ;;
    esac
    shift
done
[ -z "$purge" ] || [ -n "$removing" ] || bad_usage "--purge goes with --uninstall"
builds=$prefix.builds agent=$prefix/bin/bootstrap-agent link=$bin_dir/bootstrap-agent
check_prefix

if [ -z "$removing" ]; then
    # A whole path, so that pip can never take it for the name of a project on an index.
    source=$(realpath -m -- "${source:-$(dirname -- "$0")}")
    case $source in
        *.whl) [ -f "$source" ] ;;
        *) [ -d "$source" ] ;;
    esac || bad_usage "$source is neither a wheelhouse nor a wheel"
fi
[ "$(id -u)" = 0 ] || [ -n "${BOOTSTRAP_AGENT_ROOT:-}" ] || fail "this needs root" "run it with sudo"

mkdir -p "${prefix%/*}/"
exec 9<"${prefix%/*}/"
flock -w 600 9 || fail "another installer is at work" "wait for it to end"
refuse_during_a_run
if [ -n "$removing" ]; then
    uninstall
else
    [ -z "$os_packages" ] || install_os_packages 9<&-
    install_program "$@"
fi
