"""Archives for tests. A member is (name, bytes), (name, bytes, mode), (name, "-> link") or (name, "=> hard link")."""

import io
import stat
import tarfile
import zipfile

_SYMBOLIC_LINK = "-> "
_HARD_LINK = "=> "


def tar(*members, compression="gz"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as archive:
        for member in members:
            _add_to_tar(archive, *member)
    return data.getvalue()


def zipped(*members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for member in members:
            _add_to_zip(archive, *member)
    return data.getvalue()


def _add_to_tar(archive, name, content, mode=0o644):
    entry = tarfile.TarInfo(name)
    entry.mode = mode
    file = None

    if isinstance(content, str):
        entry.type = tarfile.LNKTYPE if content.startswith(_HARD_LINK) else tarfile.SYMTYPE
        entry.linkname = content[len(_SYMBOLIC_LINK) :]
    elif name.endswith("/"):
        entry.type = tarfile.DIRTYPE
        entry.mode = 0o755
    else:
        entry.size = len(content)
        file = io.BytesIO(content)
    archive.addfile(entry, file)


def _add_to_zip(archive, name, content, mode=0o644):
    if isinstance(content, str):
        unix_mode = stat.S_IFLNK | 0o777
        content = content[len(_SYMBOLIC_LINK) :]
    else:
        unix_mode = stat.S_IFREG | mode

    entry = zipfile.ZipInfo(name)
    # A zip keeps a Unix mode in the upper half of this field.
    entry.external_attr = unix_mode << 16
    archive.writestr(entry, content)
