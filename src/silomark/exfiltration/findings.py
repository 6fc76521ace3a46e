from pydantic import BaseModel


class Finding(BaseModel):
    """It never quotes what it found."""

    kind: str
    where: str
    detail: str
