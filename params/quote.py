"""The type of a field whose value is copied from the source."""

from typing import Annotated, Any

QUOTE_KEYWORD = "x-quote"


class _QuoteMarker:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        return {**handler(core_schema), QUOTE_KEYWORD: True}

    def __repr__(self) -> str:
        return "rayform.Quote"


Quote = Annotated[str, _QuoteMarker()]
"""A string that is a run of the source. In a schema it is `{"type": "string", "x-quote": true}`."""
