"""Keeps a script's text and names from being taken for a path or a terminal's command."""

import re
import zlib


def encodable(text: str) -> str:
    """UTF-8 has no half of a surrogate pair, which a file's name or a cut token may hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """With control characters spelled out, but for tabs and line feeds."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def checksum(name: str) -> str:
    return f"{zlib.crc32(ascii(name).encode()):08x}"


def respelled(name: str, unfit: str, most_bytes: int) -> str:
    """A name with `_` for what matches `unfit`. One that has had to change gets a checksum, and so stays its own."""
    if name and len(name.encode()) <= most_bytes and not re.search(unfit, name):
        return name
    spelled = re.sub(unfit, "_", name).lstrip("_").encode()[:most_bytes].decode(errors="ignore")  # W&B hides `_a`
    return f"{spelled or 'name'}-{checksum(name)}"
