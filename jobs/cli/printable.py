"""Neither a cell nor a model may steer the terminal."""

import json


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
