"""The types of field that the audio routes share."""

from typing import Annotated

from pydantic import Field

from workers.sound import MAX_RATE

Text = Annotated[str, Field(max_length=100_000)]
Name = Annotated[str, Field(max_length=100)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Rate = Annotated[int, Field(ge=8000, le=MAX_RATE)]
