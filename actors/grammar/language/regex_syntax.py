"""Parses regexes: Python's for a `regex` constraint, and ECMAScript's for a schema's patterns."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

import regex

from . import ranges
from .expressions import ANY_CHARACTER, ANY_TEXT, EMPTY, Expression, characters, choice, repeat, sequence
from .ranges import Ranges
from .scanner import Scanner


@dataclass(frozen=True)
class Assertion:
    kind: Literal["^", "$", "=", "!"]
    """Which assertion this is: a start or end anchor, or a positive or negative lookahead."""
    position: int
    body: "Syntax" = EMPTY


@dataclass(frozen=True)
class Compound:
    """A sequence, choice or repeat that contains an anchor or lookahead, and so is not yet a plain expression."""

    kind: Literal["sequence", "choice", "repeat"]
    parts: tuple["Syntax", ...]
    low: int = 1
    high: int | None = 1


Syntax = Expression | Assertion | Compound

_ASCII_CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": ranges.of(" \t\n\v\f\r"),
}
_ECMA_SPACES = ranges.union([*ranges.of(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)])
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "a": "\a", "b": "\b"}

_FLAGS = re.compile(r"\?([aimsux]*)(?:-([imsx]+))?([:)])")
_GROUP_NAME = re.compile(r"\?P?<(\w+)>")
_LOOKAROUND = re.compile(r"\?(<?)([=!])")
_COMMENT = re.compile(r"\(\?#[^)]*\)")
_SPACE_OR_COMMENTS = re.compile(r"(?:\s|#.*)+", re.ASCII)
_BACKREFERENCE = re.compile(r"\\(?![0-7]{3})([1-9]\d?)|\\k<(\w+)>|\(\?P=(\w+)\)")
_PROPERTY = re.compile(r"[pP](\{[^}]*\}|[A-Z])")
_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_HEX = re.compile(r"[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_OCTAL = re.compile(r"[0-7]{1,3}")
_CONTROL_LETTER = re.compile(r"c([A-Za-z])")
_NAMED_CHARACTER = re.compile(r"N\{([^}]*)\}")


class RegexParser:
    def __init__(self, source: str, name: str, *, ecma: bool) -> None:
        self.scanner = Scanner(source, name)
        self.loosened: list[tuple[str, int]] = []
        """The regex features that masks cannot enforce, with their positions. The parsed regex then matches more."""
        self._ecma = ecma
        self._flags = frozenset("a" if ecma else "")
        self._groups: dict[str, Syntax] = {}
        self._group_count = 0
        self._repairs: list[tuple[int, int, str]] = []

    def parse(self) -> Syntax:
        syntax = self._alternatives()
        if self.scanner.peek():
            self.scanner.fail("a parenthesis closes no group")
        return syntax

    def strict_source(self) -> str:
        """Return the regex with its lax syntax, which browsers accept and jsonschema-rs refuses, made strict."""
        source = self.scanner.source
        for start, end, replacement in sorted(self._repairs, reverse=True):
            source = source[:start] + replacement + source[end:]
        return source

    def _alternatives(self) -> Syntax:
        options = [self._sequence()]
        while self.scanner.take("|"):
            options.append(self._sequence())
        plain = [option for option in options if isinstance(option, Expression)]
        return choice(plain) if len(plain) == len(options) else Compound("choice", tuple(options))

    def _sequence(self) -> Syntax:
        parts = []
        while self._skip_space() not in ("", "|", ")"):
            parts.append(self._quantified(self._atom()))
        plain = [part for part in parts if isinstance(part, Expression)]
        return sequence(*plain) if len(plain) == len(parts) else Compound("sequence", tuple(parts))

    def _skip_space(self) -> str:
        while self.scanner.match(_COMMENT) or ("x" in self._flags and self.scanner.match(_SPACE_OR_COMMENTS)):
            pass
        return self.scanner.peek()

    def _quantified(self, atom: Syntax) -> Syntax:
        self._skip_space()
        start = self.scanner.position
        if not (bounds := self.scanner.quantifier()):
            return atom
        if self.scanner.source.startswith("{,", start):
            self._repairs.append((start, start + 1, "{0"))
        if not self.scanner.take("?") and self.scanner.take("+"):  # A lazy repeat matches the same texts.
            self.loosened.append(("a possessive repeat", start))
        return repeat(atom, *bounds) if isinstance(atom, Expression) else Compound("repeat", (atom,), *bounds)

    def _atom(self) -> Syntax:
        scanner, start = self.scanner, self.scanner.position
        if scanner.quantifier():
            scanner.fail("there is nothing to repeat", start)
        if reference := scanner.match(_BACKREFERENCE):
            return self._backreference(reference)
        if scanner.take(r"\b") or scanner.take(r"\B"):
            return self._loosen("a word boundary", start)
        if scanner.take(r"\A"):
            return Assertion("^", start)
        if scanner.take(r"\Z") or scanner.take(r"\z"):
            return Assertion("$", start)
        match character := scanner.next():
            case "(":
                return self._group(start)
            case "[":
                return self._class(start)
            case "^" | "$" if "m" in self._flags:
                return self._loosen("an anchor in multiline mode", start)
            case "^" | "$":
                return Assertion("^" if character == "^" else "$", start)
            case "." if "s" in self._flags:
                return ANY_CHARACTER
            case ".":
                return characters(ranges.complement(ranges.of("\n\r\u2028\u2029" if self._ecma else "\n")))
            case "{" | "}" | "]":
                self._repairs.append((start, start, "\\"))
        member = self._escape() if character == "\\" else character
        return characters(self._fold_case(ranges.of(member)) if isinstance(member, str) else member)

    def _group(self, start: int) -> Syntax:
        scanner, outer_flags = self.scanner, self._flags
        names, lookaround = [], None
        if flags := scanner.match(_FLAGS):
            self._flags = self._flags.union(flags[1]).difference(flags[2] or "")
            if flags[3] == ")":
                return EMPTY
        elif scanner.take("?>"):
            self.loosened.append(("an atomic group", start))
        elif not (lookaround := scanner.match(_LOOKAROUND)):
            self._group_count += 1
            names = [str(self._group_count), *([name[1]] if (name := scanner.match(_GROUP_NAME)) else [])]
        loosened_before = len(self.loosened)
        with scanner.group(start):
            body = self._alternatives()
        self._flags = outer_flags
        self._groups.update(dict.fromkeys(names, body))
        if not lookaround:
            return body
        if lookaround[1] or len(self.loosened) > loosened_before:
            return self._loosen("a lookbehind" if lookaround[1] else "this lookahead", start)
        return Assertion("=" if lookaround[2] == "=" else "!", start, body)

    def _backreference(self, reference: re.Match[str]) -> Syntax:
        group = self._groups.get(reference[1] or reference[2] or reference[3])
        if group is None:
            self.scanner.fail("a backreference names no group", reference.start())
        self.loosened.append(("a backreference", reference.start()))
        return repeat(group, 0, 1) if isinstance(group, Expression) else ANY_TEXT

    def _class(self, start: int) -> Expression:
        scanner = self.scanner
        if self._ecma and scanner.take("^]"):
            self._repairs.append((start, scanner.position, r"[\s\S]"))
            return ANY_CHARACTER
        negated = scanner.take("^")
        first = scanner.position
        listed: list[tuple[int, int]] = []
        classes: list[tuple[int, int]] = []
        while scanner.position == first or not scanner.take("]"):
            members = [self._class_member(start)]
            dash = scanner.position
            if not scanner.source.startswith("-]", dash) and scanner.take("-"):
                low, high = members[0], self._class_member(start)
                if isinstance(low, str) and isinstance(high, str):
                    if low > high:
                        scanner.fail("a range runs backwards", dash)
                    listed.append((ord(low), ord(high)))
                    continue
                members += ["-", high]
                self._repairs.append((dash, dash, "\\"))
            listed += [(ord(member), ord(member)) for member in members if isinstance(member, str)]
            classes += [span for member in members if not isinstance(member, str) for span in member]
        inside = ranges.union([*self._fold_case(ranges.union(listed)), *classes])
        return characters(ranges.complement(inside) if negated else inside)

    def _class_member(self, start: int) -> str | Ranges:
        if not self.scanner.peek():
            self.scanner.fail("a character class is never closed", start)
        return self._escape() if self.scanner.take("\\") else self.scanner.next()

    def _escape(self) -> str | Ranges:
        """Parse the escape after a backslash, and return its character or character class."""
        scanner, start = self.scanner, self.scanner.position - 1
        try:
            if found := scanner.match(_PROPERTY):
                return ranges.matching(regex.compile(f"\\{found[0]}+"))
            if found := scanner.match(_SURROGATE_PAIR):
                return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
            if found := scanner.match(_HEX):
                return chr(int("".join(found.groups("")), 16))
            if found := scanner.match(_NAMED_CHARACTER):
                return unicodedata.lookup(found[1])[0]
        except (regex.error, KeyError, ValueError, OverflowError):
            scanner.fail("an escape names no character or property", start)
        if found := scanner.match(_OCTAL):
            return chr(int(found[0], 8))
        if found := scanner.match(_CONTROL_LETTER):
            return chr(ord(found[1]) % 32)
        letter = scanner.next()
        if letter in "dwsDWS":
            members = self._shorthand(letter.lower())
            return members if letter.islower() else ranges.complement(members)
        if letter.isascii() and letter.isalnum():
            return _CONTROLS.get(letter) or scanner.fail(f"\\{letter} is not a known escape", start)
        if letter not in "^$\\.*+?()[]{}|/":
            self._repairs.append((start, scanner.position, f"\\x{ord(letter):02x}" if letter.isascii() else letter))
        return letter

    def _shorthand(self, letter: str) -> Ranges:
        if self._ecma and letter == "s":
            return _ECMA_SPACES
        return _ASCII_CLASSES[letter] if "a" in self._flags else ranges.matching(re.compile(f"\\{letter}+"))

    def _fold_case(self, members: Ranges) -> Ranges:
        if "i" not in self._flags or not members:
            return members
        spans = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in members)
        alike = re.findall(f"[{spans}]", ranges.cased_letters(), re.I | (re.ASCII if "a" in self._flags else 0))
        return ranges.union([*members, *ranges.of(alike)])

    def _loosen(self, feature: str, position: int) -> Expression:
        self.loosened.append((feature, position))
        return EMPTY
