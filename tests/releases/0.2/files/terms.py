from pydantic import BaseModel

from rayform import Quote


class Terms(BaseModel):
    parties: list[Quote]
    governing_law: Quote | None
