"""The node's half: it opens each model for the app, and seals what the app sends back."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict

from silomark.aggregation.base import Part
from silomark.errors import ModelError, ProtocolError
from silomark.exfiltration.guard import Guard
from silomark.federation.member import Member
from silomark.federation.messages import Tested, Ticket, round_label
from silomark.federation.vault import Vault
from silomark.files import StrPath
from silomark.flower import carrying
from silomark.flower.carrying import RECORD, Copy, Hello, Here, Terms
from silomark.models.weights import Weights, read_model, write_model
from silomark.study.settings import AggregationSettings, GuardSettings
from silomark.wire import Header, header_name, read_header

App = Callable[[Message, Context], Message]
_log = logging.getLogger(__name__)


class Mod:
    """A client mod. Each node keeps its keys, and in the end its copy, under `folder`.

    The node's own config may set `silomark-folder` and `silomark-name`.
    """

    def __init__(self, folder: StrPath = "~/silomark", *, min_sites: int = 3) -> None:
        self._folder = Path(folder)
        self._settings = AggregationSettings(mode="ckks", min_sites=min_sites)

    def __call__(self, message: Message, context: Context, app: App) -> Message:
        try:
            return self._answer(message, context, app)
        except Exception:  # Flower would send the error's text to the server.
            _log.exception("Refused.")
            return Message(Error(0, "The node's own log says why."), reply_to=message)

    def _answer(self, message: Message, context: Context, app: App) -> Message:
        name = str(context.node_config.get("silomark-name", f"node-{context.node_id}"))
        root = Path(str(context.node_config.get("silomark-folder", self._folder))).expanduser()
        folder, frames = root / f"run-{context.run_id}" / name, carrying.frames_in(message.content)
        first, vault = read_header(frames, Hello, Terms), Vault(folder / "private/site.key")
        if not isinstance(first, Terms):
            start = carrying.weights_of(message.content.array_records["start"])
            write_model(folder / "private/start", start, {"order": json.dumps([*start])})
            return _reply(message, [Here(name=name, identity=vault.identity.public).frame()])
        node, rest = _Node(name, self._settings, first, vault, folder / "private"), list(frames)
        if header_name(rest[0]) == Ticket.__name__:
            return _reply(message, node.handle(rest))
        copy = read_header(frames := iter(rest), Copy)
        weights = node.receive(frames)
        if copy.final:
            write_model(folder / "model.safetensors", weights, {"format": "pt"})
            shutil.rmtree(folder / "private")
            return _reply(message, [])
        tested = Tested(pilot=first.pilot.read(weights) if first.pilot else None)
        del message.content[RECORD]
        given = {name: Array(np.asarray(array)) for name, array in weights.items()}
        message.content[first.arrays] = ArrayRecord(given)
        reply = app(message, context)
        if reply.has_error():
            raise ModelError(f"The app failed: {reply.error.reason}")
        if trained := list(reply.content.array_records.values()):
            rows = next(
                m[first.rows] for m in reply.content.metric_records.values() if first.rows in m
            )
            node.keep(copy.round, weights, carrying.weights_of(trained[0]), int(str(rows)))
        metrics = RecordDict(dict(reply.content.metric_records.items()))
        return _reply(message, [tested.frame()], metrics)


def _reply(message: Message, frames: Iterable[bytes], content: RecordDict | None = None) -> Message:
    content = content or RecordDict()
    content[RECORD] = carrying.as_record(frames)
    return Message(content, reply_to=message)


class _Node(Member):
    requests = ()

    def __init__(
        self, name: str, settings: AggregationSettings, terms: Terms, vault: Vault, folder: Path
    ) -> None:
        start, facts = read_model(folder / "start")
        self._order, self._layout = json.loads(facts["order"]), carrying.layout_of(start)
        self._path = folder / "update"
        self._update, self._facts = read_model(self._path) if self._path.exists() else ({}, {})
        super().__init__(name, int(self._facts.get("rows", 1)), settings, terms.roster, vault)

    def receive(self, frames: Iterator[bytes]) -> Weights:
        weights = self.side_for(frames).open(frames, self._layout)
        return {name: weights[name] for name in self._order}

    def keep(self, number: int, received: Weights, trained: Weights, rows: int) -> None:
        guarded = trained | Guard(GuardSettings(), self._layout)(received, trained, number)
        self._layout.check(guarded)
        facts = {"label": round_label(number), "rows": str(rows)}
        write_model(self._path, {n: guarded[n] for n in self._layout.spans}, facts, private=True)

    def parts(self, label: str) -> Sequence[Part]:
        if self._facts.get("label") != label:
            raise ProtocolError("The server asked for a sum that this node has no part in.")
        return [Part(self._update, self._layout)]

    def answer(self, request: Header, frames: Iterator[bytes]) -> Iterable[bytes]:
        raise ProtocolError("The server sent a message out of turn.")
