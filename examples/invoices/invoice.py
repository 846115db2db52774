from datetime import date
from decimal import Decimal

from pydantic import BaseModel, Field

from rayform import Quote, Quoted


class Invoice(BaseModel):
    supplier: Quote
    number: Quote
    date: Quoted[date]
    total: Quoted[Decimal] = Field(max_digits=12, decimal_places=2)
