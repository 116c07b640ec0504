"""`--pattern`: what the end of a path says about an image."""

import re

from embryo_dist.config.schema import nearest
from embryo_dist.errors import UserError

_NUMBER = r"[-+]?\d+(?:[.,]\d+)?"
_NUMERIC = {"focal": _NUMBER, "hpi": _NUMBER, "run": r"\d{1,9}", "well": r"\d{1,9}"}
FIELDS = ("embryo", "patient", "slide", "label", *_NUMERIC, "*")


class Pattern:
    def __init__(self, text: str) -> None:
        path = re.sub(r"\{\s*\*\s*\}|\*+", "{*}", text.replace("\\", "/").removeprefix("./").lstrip("/"))
        pieces = re.split(r"\{([^{}]*)\}", path)
        literals, fields = pieces[::2], [field.strip().lower() for field in pieces[1::2]]
        for field in fields:
            if field not in FIELDS:
                raise UserError(f"--pattern has no field {{{field}}}: {nearest(field, FIELDS)}")
        if not {"embryo", "slide"} & set(fields) and not text.lower().endswith(".pdb"):
            raise UserError("--pattern must name the embryo, with {embryo} or with {slide} and {well}.")
        expression = re.escape(literals[0])
        for place, (field, after) in enumerate(zip(fields, literals[1:], strict=True)):
            if field == "*":
                expression += "[^/]*"
            elif field in fields[:place]:
                expression += f"(?P={field})"
            else:
                # Names hold underscores and dots (D2019.04.23_S1_4), so a name takes all that it can,
                # unless it is {*} that would be left with less.
                yields = fields[place + 1 : place + 2] == ["*"] and after != "."
                name = "[^/]+?" if yields else "[^/]+(?<![-+])"
                expression += f"(?P<{field}>{_NUMERIC.get(field, name)})"
            expression += re.escape(after)
        self._expression = re.compile(expression, re.IGNORECASE)
        self._depth = "".join(literals).count("/") + 1

    def match(self, path: str) -> dict[str, str] | None:
        """The fields in `path`, or None if it does not end in this pattern."""
        found = self._expression.fullmatch("/".join(path.rsplit("/", self._depth)[-self._depth :]))
        return found.groupdict() if found else None
