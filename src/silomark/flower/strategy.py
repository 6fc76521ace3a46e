"""The server's half: Flower's FedAvg, over a model that it marks and cannot read."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid, strategy
from flwr.serverapp.strategy.strategy_utils import sample_nodes

from silomark.errors import QuorumError, StudyError
from silomark.federation.convener import Convener, Held
from silomark.federation.coordinator import clear_start, copies
from silomark.federation.costs import Costs, Stopwatch
from silomark.federation.link import Link
from silomark.federation.messages import Tested, round_label
from silomark.federation.recipients import Recipients
from silomark.files import StrPath, write_atomic
from silomark.flower import carrying
from silomark.flower.carrying import RECORD, Copy, Hello, Here, Terms
from silomark.identity import Roster
from silomark.jobs.run_folder import RunFolder
from silomark.models.weights import Weights, write_model
from silomark.study.loading import parse_study
from silomark.watermark.additive import predicted_score
from silomark.watermark.key_file import save_key
from silomark.watermark.keygen import new_key, refuse_untraceable
from silomark.watermark.study_marks import StudyMarks
from silomark.wire import read_header

_log = logging.getLogger(__name__)


class FedAvg(strategy.FedAvg):
    """Takes Flower's own options too. The owner key goes to `out/run-ID/coordinator`."""

    def __init__(self, *, owner: str, out: StrPath, min_sites: int = 3, **options: Any) -> None:
        for name in ("min_train_nodes", "min_available_nodes"):
            options[name] = max(min_sites, options.get(name, 0))
        super().__init__(**options)
        self._owner, self._out, self._min_sites = owner, Path(out).expanduser(), min_sites

    def start(  # type: ignore[override]
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        **options: Any,
    ) -> strategy.Result:
        """The result has metrics and no arrays: each node saves its own copy."""
        if options.get("evaluate_fn"):
            raise StudyError("The server cannot read the model. Evaluate at the nodes instead.")
        self._grid, self._timeout = grid, timeout
        self._open(initial_arrays, num_rounds)
        result = super().start(grid, ArrayRecord(), num_rounds, timeout, **options)
        final = Copy(round=num_rounds, final=True).frame()
        copy_for = self._copies(list(self._nodes), num_rounds)
        saved = dict(self.exchange(list(self._nodes), lambda site: chain([final], copy_for(site))))
        if missing := self._nodes.keys() - saved.keys():
            _log.warning("These nodes did not get the final model: %s.", ", ".join(missing))
        return result

    def _open(self, initial: ArrayRecord, rounds: int) -> None:
        folder, start = (
            RunFolder(self._out / f"run-{self._grid.run.run_id}"),
            carrying.weights_of(initial),
        )
        folder.refuse_used()
        hello = {RECORD: carrying.as_record([Hello().frame()]), "start": initial}
        nodes = sample_nodes(self._grid, self.min_available_nodes, 0)[1]
        replies = self._ask({node: RecordDict(dict(hello)) for node in nodes})
        found = {node: read_header(frames, Here) for node, frames in replies}
        self._nodes = {here.name: node for node, here in found.items()}
        if not self._min_sites <= len(self._nodes) == len(found):
            raise QuorumError(
                f"{len(self._nodes)} differently named nodes answered, and {self._min_sites} are "
                "needed. Give each silomark's mod, and its own silomark-name."
            )
        settings = {"owner": self._owner, "sites": dict.fromkeys(self._nodes, "")}
        aggregation = {"mode": "ckks", "min_sites": self._min_sites}
        study = parse_study(settings | {"training": {"rounds": rounds}, "aggregation": aggregation})
        self._start: Weights = start
        self._layout = carrying.layout_of(start)
        key = new_key(start, self._layout.matrices, study.watermark, owner=self._owner)
        refuse_untraceable(key.size, "run it with silomark train")
        write_model(folder.start, start, {})
        save_key(key, folder.key)
        write_atomic(folder.commitment, key.commitment_text().encode())
        self._marks = marks = StudyMarks(study, key, start)
        self._recipients = Recipients(key, study, lambda _, all_: [*all_], folder.duties().keep_key)
        roster = Roster(terms=key.commitment, members={h.name: h.identity for h in found.values()})
        self._terms = Terms(
            roster=roster,
            pilot=marks.additive.pilot if marks.additive else None,
            arrays=self.arrayrecord_key,
            rows=self.weighted_by_key,
        ).frame()
        self._link = Link(self, Costs(), Stopwatch())
        self._convener = Convener(study.aggregation, roster, self._link)
        self._convener.admit()
        self._model: Held | None = None
        self._boost = 0.0

    def _ask(self, contents: dict[int, RecordDict]) -> Iterator[tuple[int, Iterator[bytes]]]:
        # As training messages, since mods run only for the kinds that an app has registered.
        messages = [Message(content, node, MessageType.TRAIN) for node, content in contents.items()]
        for reply in self._grid.send_and_receive(messages, timeout=self._timeout):
            if reply.has_content():
                yield reply.metadata.src_node_id, carrying.frames_in(reply.content)

    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        records = {
            self._nodes[s]: carrying.as_record(chain([self._terms], request_for(s))) for s in sites
        }
        replies = (
            self._ask({node: RecordDict({RECORD: one}) for node, one in records.items()})
            if sites
            else ()
        )
        return ((self._name(node), frames) for node, frames in replies)

    def reachable(self, sites: Sequence[str], *, patient: bool) -> list[str]:
        online = set(self._grid.get_node_ids())
        return [site for site in sites if self._nodes[site] in online]

    def _name(self, node: int) -> str:
        return next(name for name, own in self._nodes.items() if own == node)

    def _copies(self, sites: Sequence[str], after: int) -> Callable[[str], Iterable[bytes]]:
        if self._model is None:
            return lambda _: clear_start(self._start, self._layout)
        self._recipients.note(sites, after, dict.fromkeys(self._nodes, 1) | self._link.present)
        return copies(self._model, self._marks, after)

    def _with_copies(self, messages: Iterable[Message], number: int, after: int) -> list[Message]:
        drawn = {
            self._name(m.metadata.dst_node_id): m
            for m in messages
            if m.metadata.dst_node_id in self._nodes.values()
        }
        copy_for = self._copies(list(drawn), after)
        for site, message in drawn.items():
            frames = chain([self._terms, Copy(round=number).frame()], copy_for(site))
            message.content = RecordDict({**message.content, RECORD: carrying.as_record(frames)})
        return list(drawn.values())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._convener.admit()
        messages = super().configure_train(server_round, arrays, config, grid)
        return self._with_copies(messages, server_round, server_round - 1)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = super().configure_evaluate(server_round, arrays, config, grid)
        return self._with_copies(messages, 0, server_round)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = {
            self._name(r.metadata.src_node_id): r.content for r in replies if r.has_content()
        }
        readings = []
        for site, content in contents.items():
            readings.append(read_header(carrying.frames_in(content), Tested).pilot or 0.0)
            metrics = next(iter(content.metric_records.values()))
            self._link.present[site] = int(str(metrics[self.weighted_by_key]))
        label = round_label(server_round)
        rows, (self._model,) = self._convener.sum(label, contents, [self._layout], "upload")
        self._boost = self._marks.remark(
            self._model.total,
            server_round,
            rows,
            last_marked=server_round - 1,
            boost=self._boost,
            predicted=predicted_score(readings),
        )
        return None, self.train_metrics_aggr_fn(list(contents.values()), self.weighted_by_key)
