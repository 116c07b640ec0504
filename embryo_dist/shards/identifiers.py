"""Match ids that a spreadsheet or a typist has changed."""

import bisect
import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

_EXTENSION = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|avi|mp4|svs|ndpi|pdb)$")
_PADDING = re.compile(r"(?<!\d)0+(?=\d)")
_PUNCTUATION = re.compile(r"[\W_]+")
_BESIDE_A_LETTER = re.compile(r"(?<!\d)-|-(?!\d)")
_WHOLE_NUMBER = re.compile(r"^(\d+)[.,]0$")


def loose(name: str) -> str:
    """An id without letter case, punctuation, spaces, leading zeros, a final `.0` or a file extension.

    Punctuation between two digits stays, as a dash: 1-23 is not 12-3.
    """
    return _PADDING.sub("", _BESIDE_A_LETTER.sub("", _dashed(name))) or name


def run_together(name: str) -> str:
    """`loose`, without the punctuation between digits either: 12-345 may have been typed as 12345."""
    return _PADDING.sub("", _dashed(name).replace("-", "")) or name


def _dashed(name: str) -> str:
    name = _EXTENSION.sub("", unicodedata.normalize("NFKC", name).casefold().strip())
    return _PUNCTUATION.sub("-", _WHOLE_NUMBER.sub(r"\1", name))


def among(names: Iterable[str], known: Iterable[str]) -> set[str]:
    """Those of `names` that may be one of `known`, written another way."""
    known = set(known)
    spelt, together = set(map(loose, known)), set(map(run_together, known))
    return {
        name for name in set(names) if {loose(name), run_together(name)} & spelt or loose(name) in together
    }


def match(typed: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """The known id that each typed one means: itself, or else the only one that is loosely equal."""
    names = set(typed)
    found = {name: name for name in names if name in known}
    rest = names - found.keys()
    alike = defaultdict(list)
    for name in known if rest else ():
        alike[loose(name)].append(name)
    for name in rest:
        meant = alike.get(loose(name), [])
        # Beside a row for 007, a row for 7 is another embryo; e1 beside E1 is the same one.
        if len(meant) == 1 and (meant[0] not in names or meant[0].casefold() == name.casefold()):
            found[name] = meant[0]
    return found


def nearest_ids(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """The most similar known id to each name, sought among those that start or end most like it."""
    forwards = sorted(known)
    backwards = sorted(name[::-1] for name in forwards)
    found = {}
    for name in names if forwards else ():
        start, end = bisect.bisect(forwards, name), bisect.bisect(backwards, name[::-1])
        near = forwards[max(start - 2, 0) : start + 2]
        near += [other[::-1] for other in backwards[max(end - 2, 0) : end + 2]]
        (found[name],) = difflib.get_close_matches(name, near, n=1, cutoff=0)
    return found
