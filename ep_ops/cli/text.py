"""Reads the training text, however it was saved, as UTF-8 bytes with plain newlines."""

import codecs
import pathlib
import unicodedata

from ep_ops.cli.errors import UsageError

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: pathlib.Path | None, encoding: str | None, least: int) -> tuple[bytes, str]:
    """The text, and a few words on where it came from. With no ``path``, Python's own language reference."""
    if path is None:
        from pydoc_data.topics import topics

        text, source = "\n".join(topics[name] for name in sorted(topics)), "pydoc_data.topics"
    else:
        try:
            raw = path.read_bytes()
        except OSError as error:
            reason = "the file does not exist" if isinstance(error, FileNotFoundError) else error.strerror
            raise UsageError(f"cannot read --data {path}: {reason}.") from error
        text, how = _decode(raw, encoding, path)
        source = f"{path} ({how})"
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    data = unicodedata.normalize("NFC", text).encode()
    if len(data) < least:
        raise UsageError(
            f"{source} is too short: it has {len(data)} bytes of text, and one sequence needs {least}. "
            "Give more text, or lower --seq-len."
        )
    return data, source


def _decode(raw: bytes, encoding: str | None, path: pathlib.Path) -> tuple[str, str]:
    encoding = encoding or next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if encoding is not None:
        try:
            return raw.decode(encoding), encoding
        except LookupError as error:
            raise UsageError(f"--encoding {encoding} is not a text encoding that Python knows.") from error
        except UnicodeError as error:
            raise UsageError(f"{path} is not valid {encoding}: {error}. Name its encoding with --encoding.") from error
    if raw.count(0) <= len(raw) // 100:  # UTF-16 without a mark is often valid UTF-8 too, but full of zero bytes
        try:
            return raw.decode(), "utf-8"
        except UnicodeDecodeError:
            pass
    guess = _guess_encoding(raw)
    if guess is None:
        raise UsageError(f"{path} does not look like text. If it is, name its encoding with --encoding.")
    return raw.decode(guess), f"read as {guess}, a guess; --encoding overrides it"


def _guess_encoding(raw: bytes) -> str | None:
    from charset_normalizer import from_bytes

    matches = from_bytes(raw)
    best = matches.best()
    if best is None or "\0" in str(best):
        return None
    # Single-byte code pages are hard to tell apart. Where it reads about as well as any, take the commonest.
    western = [match for match in matches if "cp1252" in match.could_be_from_charset]
    close = western and western[0].chaos <= best.chaos + 0.1 and western[0].coherence >= best.coherence - 0.05
    return "cp1252" if close else best.encoding
