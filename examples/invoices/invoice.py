from pydantic import BaseModel

from rayform import Quote


class Invoice(BaseModel):
    supplier: Quote
    number: Quote
    date: Quote
    total: Quote
