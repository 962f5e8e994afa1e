"""Ids are text, whatever type a spreadsheet or a JSON encoder gave them. Keywords are spelled in many ways too."""

import re
import unicodedata

MAX_ID_BYTES = 256
# What programs, spreadsheets and SQL dumps write for a missing value.
NO_ID = ("None", "null", "NULL", "NaN", "nan", "undefined", "NA", "N/A", "n/a", "#N/A", "<NA>", "\\N")
WHOLE_NUMBER = r"^(-?\d+)\.0+$"

_WHOLE_NUMBER = re.compile(WHOLE_NUMBER)


def clean_id(value: object) -> str:
    """17850, 17850.0 and " 17850.0" are all "17850". Leading zeros stay. A missing id is empty."""
    text = str(value).strip()
    return "" if text in NO_ID else _WHOLE_NUMBER.sub(r"\1", text) if ".0" in text else text


def plain(word: str) -> str:
    """Without case, spacing or punctuation: "Order #" is "orderno"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", word).casefold().replace("#", "no"))
