"""A model behind HTTP: `{"inputs": [...]}` goes out, and `{"predictions": [...]}` comes back."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any

from silomark.errors import NetworkError

_MAX_REPLY_BYTES = 64 << 20
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Triggers go to the address that was named, and to no other."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass(frozen=True)
class Endpoint:
    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 30
    retries: int = 3
    rate: float = 5
    """Requests a second, at most."""
    batch: int = 32

    def __post_init__(self) -> None:
        is_positive = min(self.timeout, self.rate, self.batch, self.retries + 1) > 0
        if not is_positive or not self.url.lower().startswith(("http://", "https://")):
            raise NetworkError("Give an http or https address, and limits above 0.")

    def __call__(self, inputs: Any) -> list[Any]:
        rows = inputs.to_dict("records") if hasattr(inputs, "to_dict") else inputs
        answers: list[Any] = []
        for start in range(0, len(rows), self.batch):
            part = rows[start : start + self.batch]
            answers += self._ask(part if isinstance(part, list) else part.tolist())
        return answers

    def _ask(self, rows: list[Any]) -> list[Any]:
        headers = {"Content-Type": "application/json", **self.headers}
        request = urllib.request.Request(self.url, json.dumps({"inputs": rows}).encode(), headers)
        for attempt in range(self.retries + 1):
            time.sleep(2**attempt / self.rate)
            try:
                with urllib.request.build_opener(_NoRedirects).open(
                    request, None, self.timeout
                ) as reply:
                    return _predictions(reply.read(_MAX_REPLY_BYTES), len(rows))
            except urllib.error.HTTPError as error:
                cause = f"status {error.code}"
                if error.code not in _WORTH_RETRYING:
                    break
            except (OSError, HTTPException, ValueError) as error:
                cause = type(getattr(error, "reason", error)).__name__
        raise NetworkError(
            f"The endpoint failed ({cause}), so there is no verdict. Check its address and "
            "SILOMARK_AUTHORIZATION, or raise --timeout or lower --rate."
        )


def _predictions(content: bytes, count: int) -> list[Any]:
    try:
        found = json.loads(content)
        found = found["predictions"] if isinstance(found, dict) else found
        if isinstance(found, list) and len(found) == count:
            return found
    except (ValueError, KeyError, RecursionError):
        pass
    raise NetworkError(
        'The endpoint must answer {"predictions": [...]}, with one for each input. For another '
        "form, wrap it in a Python function, or export the queries."
    )
