"""Made-up packages, and the real tools that install them in a guest."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .commands import host
from .guest import Guest

Versions = dict[str, str]  # This maps each installed package's name to its version.


class Made(NamedTuple):
    """A package with no files. The repository has it at versions 1 and 2, and what is installed starts at 1."""

    name: str
    depends: tuple[str, ...] = ()  # "name", or "name >= 2"
    provides: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    replaces: tuple[str, ...] = ()  # It conflicts with these too.
    installed: str = ""  # "manual" or "auto"


def build_deb(
    guest: Guest, scratch: Path, name: str, version: str, fields: dict[str, str], files: dict[str, str]
) -> str:
    """Puts a .deb in /srv/repo, and returns its entry for the index."""
    tree = scratch / f"{name}-{version}".replace(":", "")
    common = {"Architecture": "all", "Maintainer": "Test <test@example.com>", "Description": "for a test"}
    fields = {"Package": name, "Version": version, **common, **fields}
    control = "".join(f"{key}: {value}\n" for key, value in fields.items() if value)
    for path, text in {"DEBIAN/control": control, **files}.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text)
        (tree / path).chmod(0o755)
    (tree / "DEBIAN").chmod(0o755)
    host("dpkg-deb", "-Znone", "--build", tree, scratch / "built.deb")
    data = (scratch / "built.deb").read_bytes()
    guest.write(f"/srv/repo/{tree.name}.deb", data)
    return f"{control}Filename: ./{tree.name}.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n\n"


class Apt:
    database = "/var/lib/dpkg/status /var/lib/apt/extended_states"
    autoremove = "apt-get -y autoremove"

    def publish(self, guest: Guest, scratch: Path, packages: Sequence[Made]) -> str:
        """Before the boot. Returns the script that installs what is to be there at first."""
        index = []
        for package in packages:
            fields = {
                "Depends": ", ".join(package.depends).replace(">= 2", "(>= 2)"),
                "Provides": ", ".join(package.provides),
                "Conflicts": ", ".join(package.conflicts + package.replaces),
                "Replaces": ", ".join(package.replaces),
            }
            index += [build_deb(guest, scratch, package.name, version, fields, {}) for version in "12"]
        guest.write("/srv/repo/Packages", "".join(index))
        guest.write("/etc/apt/sources.list", "deb [trusted=yes] file:/srv/repo ./\n")
        # These hooks have nothing to do here, and take most of the time.
        guest.write("/etc/apt/apt.conf.d/zz-test", "#clear DPkg::Pre-Install-Pkgs;\n#clear DPkg::Post-Invoke;\n")
        files = " ".join(f"/srv/repo/{package.name}-1.deb" for package in packages if package.installed)
        return f"apt-get update; dpkg -i {files}; apt-mark auto {_automatic(packages)}"

    def install(self, names: Sequence[str]) -> str:
        return f"apt-get -y --allow-downgrades install {' '.join(names)}"

    def versions(self, guest: Guest) -> Versions:
        listed = guest.run("dpkg-query -W -f '${db:Status-Status} ${Package} ${Version}\n'").stdout
        return {row[1]: row[2] for row in map(str.split, listed.splitlines()) if row[0] == "installed"}


class Dnf:
    database = "/var/lib/rpm /var/lib/dnf"
    autoremove = "dnf -y autoremove"

    def publish(self, guest: Guest, scratch: Path, packages: Sequence[Made]) -> str:
        spec = "Name: all\nVersion: %{v}\nRelease: 1\nSummary: -\nLicense: none\nBuildArch: noarch\n%description\n"
        for package in packages:
            tags = {
                "Requires": package.depends,
                "Provides": package.provides,
                "Conflicts": package.conflicts + package.replaces,
                "Obsoletes": package.replaces,
            }
            lines = "".join(f"{tag}: {value}\n" for tag, values in tags.items() for value in values)
            spec += f"%package -n {package.name}\nSummary: -\n{lines}"
            spec += f"%description -n {package.name}\n%files -n {package.name}\n"
        guest.write("/srv/all.spec", spec)
        use_dnf(guest)
        files = " ".join(f"/srv/repo/noarch/{package.name}-1-1.noarch.rpm" for package in packages if package.installed)
        return f"""
            for v in 1 2; do rpmbuild --quiet -bb -D '_rpmdir /srv/repo' -D "v $v" /srv/all.spec; done
            createrepo_c --quiet /srv/repo; rpm --initdb; rpm -i {files}; dnf -y mark remove {_automatic(packages)}"""

    def install(self, names: Sequence[str]) -> str:
        return f"dnf -y install {' '.join(name.replace('=', '-') for name in names)}"

    def versions(self, guest: Guest) -> Versions:
        return dict(map(str.split, guest.run("rpm -qa --qf '%{NAME} %{VERSION}\n'").stdout.splitlines()))


def use_dnf(guest: Guest) -> None:
    """Makes dnf the host's own manager, with /srv/repo as its repository."""
    (guest.root / "usr/bin/apt-get").unlink()
    guest.write("/etc/yum.repos.d/test.repo", "[test]\nname=test\nbaseurl=file:///srv/repo\ngpgcheck=0\n")
    guest.write("/etc/dnf/vars/releasever", "13\n")
    guest.write("/etc/rpm/macros", "%_dbpath /var/lib/rpm\n")  # Debian puts it in the user's home


def _automatic(packages: Sequence[Made]) -> str:
    return " ".join(package.name for package in packages if package.installed == "auto")
