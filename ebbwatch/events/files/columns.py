"""Which of a sheet's columns holds which field."""

from collections.abc import Mapping, Sequence

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.files.formats.header import Expected
from ebbwatch.events.files.names import known_names, name_and_unit
from ebbwatch.events.ids import plain
from ebbwatch.events.stream import Vocabulary

SHOWN_HEADERS = 15


class Columns:
    """A field is looked up when it is first wanted, so a clash between columns that are not needed stops nothing."""

    def __init__(self, name: str, headers: Sequence[str], vocabulary: Vocabulary, given: Mapping[str, str]) -> None:
        self._name, self._headers, self._vocabulary = name, headers, vocabulary
        self.given = {field: header and self._named(field, header) for field, header in given.items()}
        self.used: dict[str, str] = {}

    def candidates(self, field: str) -> list[str]:
        if field in self.given:
            return [self.given[field]] if self.given[field] else []
        taken = {*self.given.values(), *(header for other, header in self.used.items() if other != field)}
        free = [header for header in self._headers if header not in taken]
        ranks = ([h for h in free if name_and_unit(h)[0] in rank.split()] for rank in self._vocabulary[field])
        return next(filter(None, ranks), [])

    def find(self, field: str) -> str | None:
        header, *rivals = self.candidates(field) or [""]
        if rivals:
            raise EbbwatchError(
                f"In {self._name}, {' or '.join(map(repr, [header, *rivals]))} could be the {field}. "
                f"Choose one, as in --column {field}={quoted(header)}."
            )
        if header:
            self.used[field] = header
        return header or None

    def need(self, field: str) -> str:
        if header := self.find(field):
            return header
        raise self.lacks(field, f"Name it with --column {field}=HEADER.")

    def lacks(self, what: str, advice: str) -> EbbwatchError:
        shown = ", ".join(repr(header[:40]) for header in self._headers[:SHOWN_HEADERS])
        more = ", ..." if len(self._headers) > SHOWN_HEADERS else ""
        return EbbwatchError(f"Found no column for {what} in {self._name}, which has {shown}{more}. {advice}")

    def _named(self, field: str, header: str) -> str:
        if found := match_header(header, self._headers):
            return found
        raise self.lacks(f"--column {field}={header}", "Correct the header's spelling.")


def match_header(wanted: str, headers: Sequence[str]) -> str | None:
    """The header that is spelled exactly so, else the only one that differs in case, spacing or punctuation."""
    if wanted in headers:
        return wanted
    alike = [header for header in headers if plain(header) == plain(wanted) != ""]
    return alike[0] if len(alike) == 1 else None


def expect(vocabulary: Vocabulary, given: Mapping[str, str], numbers: Sequence[str] = ()) -> Expected:
    usual = known_names({field: vocabulary[field] for field in numbers})
    named = {plain(header): field in numbers for field, header in given.items() if header}
    return Expected(
        known_names(vocabulary), named, lambda header: named.get(plain(header), name_and_unit(header)[0] in usual)
    )


def checked_fields(given: Mapping[str, str], fields: Sequence[str]) -> dict[str, str]:
    """The user's choices, in which `date` and `time` may stand for `timestamp` and `hour`."""
    aliases = {"date": "timestamp", "time": "hour" if given.keys() & {"date", "timestamp"} else "timestamp"}
    given = {aliases.get(field, field): header for field, header in given.items()}
    for field, header in given.items():
        if field not in fields:
            swapped = f"Write it the other way round: --column {header}={quoted(field)}."
            advice = swapped if header in fields else f"The fields are {', '.join(dict.fromkeys(fields))}."
            raise EbbwatchError(f"--column {field}={header} names no field. {advice}")
    return given


def quoted(header: str) -> str:
    return header if header.isidentifier() else f'"{header}"'
