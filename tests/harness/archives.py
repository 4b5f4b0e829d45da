"""Archives for tests. A member is (name, bytes), (name, bytes, mode), (name, "-> link") or (name, "=> hard link")."""

import io
import tarfile
import zipfile


def tar(*members, compression="gz"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as archive:
        for name, content, *mode in members:
            entry = tarfile.TarInfo(name)
            entry.mode = mode[0] if mode else 0o644
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE if content[0] == "-" else tarfile.LNKTYPE, content[3:]
            elif name.endswith("/"):
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            else:
                entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return data.getvalue()


def zipped(*members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content, *mode in members:
            entry, is_link = zipfile.ZipInfo(name), isinstance(content, str)
            entry.external_attr = (0o120777 if is_link else 0o100000 | (mode[0] if mode else 0o644)) << 16
            archive.writestr(entry, content[3:] if is_link else content)
    return data.getvalue()
