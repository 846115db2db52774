"""Regexes for JSON Schema's string formats.

Each matches only strings that the validator accepts, but not rare forms.
"""

from functools import cache

from ...language.expressions import Expression
from ...language.regexes import read_regex

# There is no year 0 and no leap second, so that a value always fits a date or timestamp column.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_FOUR = r"(?:0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_MONTH_AND_DAY}|(?:\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?"
LOCAL_DATE_TIME = f"{_DATE}[Tt]{LOCAL_TIME}"
_TIME = f"{LOCAL_TIME}(?:[Zz]|[+-]{_HOUR_AND_MINUTE})"

_N = r"\d{1,9}"
_CLOCK_DURATION = rf"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_CALENDAR_DURATION = rf"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"

# A label with hyphens in its third and fourth places would have to be valid Punycode.
_END, _MID = "[A-Za-z0-9]", "[A-Za-z0-9-]"
_LABEL = f"{_END}(?:{_MID}{{0,2}}{_END}|{_MID}(?:{_END}{_MID}|-{_END}){_MID}{{0,58}}{_END})?"
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{7}}{group}", f"(?:{group}:){{6}}{_IPV4}"]
    for before in range(8):
        head = f"(?:{group}:){{{before}}}:" if before else "::"
        tails = [f"(?:{group}:){{0,{6 - before}}}{group}"] * (before <= 6)
        tails += [f"(?:{group}:){{0,{5 - before}}}{_IPV4}"] * (before <= 5)
        forms.append(f"{head}(?:{'|'.join(tails)})?")
    return f"(?:{'|'.join(forms)})"


def _uri(*, relative: bool, more_letters: str = "") -> str:
    def character(extra: str) -> str:
        return rf"(?:[A-Za-z0-9._~!$&'()*+,;={more_letters}{extra}-]|%{_HEX}{_HEX})"

    path = f"(?:/{character(':@/')}*)?"
    authority = rf"//(?:{character(':')}*@)?(?:{character('')}*|\[{_ipv6()}\])(?::\d{{0,5}})?{path}"
    rooted = f"/(?:{character(':@')}+{path})?"
    ending = rf"(?:\?{character(':@/?')}*)?(?:#{character(':@/?')}*)?"
    absolute = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{authority}|{rooted}|{character(':@')}+{path})?"
    return f"(?:{absolute}|{authority}|{rooted}|{character('@')}+{path})?{ending}" if relative else absolute + ending


_IRI_LETTERS = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,3}|\*)?"

_REGEXES = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_CALENDAR_DURATION}(?:{_CLOCK_DURATION})?|{_CLOCK_DURATION}|{_N}W)",
    "email": rf"(?=[^@]{{1,64}}@)(?=.{{1,254}}$){_ATOM}+(?:\.{_ATOM}+)*@{_LABEL}(?:\.{_LABEL})*",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri(relative=False),
    "uri-reference": _uri(relative=True),
    "iri": _uri(relative=False, more_letters=_IRI_LETTERS),
    "iri-reference": _uri(relative=True, more_letters=_IRI_LETTERS),
    "uri-template": rf"(?:[!#$&(-;=?-\[\]_a-z~]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d{{0,8}})(?:#|{_POINTER})",
}

KNOWN_FORMATS = frozenset({*_REGEXES, "regex", "idn-email", "idn-hostname"})


@cache
def format_strings(name: str) -> Expression | None:
    """Return the expression for the strings of a known format, or None if only validation can check that format."""
    return read_regex(f"(?a){_REGEXES[name]}") if name in _REGEXES else None
