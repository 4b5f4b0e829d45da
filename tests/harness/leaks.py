"""Generated secrets, and every place in which one must not be found."""

import json
import random
import stat

EVIDENCE = "s3://logs/boot/"
_LETTERS = "ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz23456789"
_AWKWARD = "'\"\\$`&;|<>(){}[]*?!#~=+/:@%, \t\né日"
_PIECE = 8


class Generator:
    """Makes secrets from a seed. Each is made of cores that occur nowhere else, so that even a part is noticed."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.cores = []

    def plain(self):
        self.cores.append("".join(self._random.choices(_LETTERS, k=2 * _PIECE)))
        return self.cores[-1]

    def awkward(self):
        """Make a secret with characters that quoting and encoding change. Some are longer than a line of base64."""
        secret = self.plain()
        for _ in range(self._random.choice([1, 2, 6])):
            count = self._random.randint(1, 3)
            secret += "".join(self._random.choices(_AWKWARD, k=count))
            secret += self.plain()
        return secret

    def found_in(self, text):
        pieces = []
        for core in self.cores:
            pieces += [core[:_PIECE], core[_PIECE:]]
        return [piece for piece in pieces if piece in text or piece.upper() in text or piece[::-1] in text]


def prepare(host, aws):
    aws.s3.create("logs")
    (host.root / "dev").mkdir(parents=True, exist_ok=True)
    (host.root / "dev/console").touch()


def exits(host, aws):
    """Return by name each text that has left the instance, or that an ordinary user can read on it."""
    texts = {f"s3:{key}": aws.s3.get("logs", key).decode() for key in aws.s3.keys("logs")}
    texts["wait handle"] = json.dumps(aws.wait_handle_signals)
    texts["calls"] = repr([call.params for call in aws.calls if call.service in ("cloudformation", "autoscaling")])
    texts["status"] = host.agent("status").output
    texts["console"] = (host.root / "dev/console").read_text()
    for directory in (host.state, host.runtime):
        for name, text in files_under(directory, only_public=True).items():
            texts[str(directory / name)] = text
    return texts


def files_under(directory, *, only_public=False):
    texts = {}
    for path in directory.rglob("*"):
        try:
            mode = path.stat().st_mode
            is_wanted = mode & stat.S_IROTH or not only_public
            if stat.S_ISREG(mode) and is_wanted:
                texts[str(path.relative_to(directory))] = path.read_text(errors="replace")
        except FileNotFoundError:  # The guard was replacing the file.
            continue
    return texts


def leaks(generator, texts):
    """Return, by the name of each text that has any, the pieces of secrets in it."""
    leaked = {}
    for place, text in texts.items():
        pieces = generator.found_in(text)
        if pieces:
            leaked[place] = pieces
    return leaked
