"""The model that a server answers with, and swapping it for the one that its name comes to stand for."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypedDict

from rayrec import plugins
from rayrec.checkpoints.manifest import Damaged
from rayrec.config.loading import Overrides
from rayrec.errors import UserError, is_outage
from rayrec.retries import without_waiting
from rayrec.serving.held_model import HeldModel
from rayrec.serving.limits import Limits
from rayrec.serving.pacing import taking_short_turns
from rayrec.serving.retired import Retired, freeze_garbage_collector
from rayrec.serving.service import DEFAULT_CANDIDATES, Service
from rayrec.serving.sighting import Sighting, look_at, without_links
from rayrec.storage import Location
from rayrec.training.monitor import say

POLL_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 4.0
_LONGEST_RETRY_SECONDS = 60.0
_STOP_SECONDS = 5.0


class LiveOptions(TypedDict, total=False):
    """The keyword arguments of `LiveService` that another process can be given."""

    code: Sequence[str]
    overrides: Overrides
    ranker_overrides: Overrides
    candidates: int
    ranker_item: str | None
    device: str
    in_place: bool
    poll_seconds: float


class _Refusal(NamedTuple):
    """Why a model was not taken. It holds no exception, whose frames would keep the model in memory."""

    reason: str
    is_incomplete: bool
    """Whether its files are absent or damaged, as they are while it is copied."""

    @classmethod
    def of(cls, error: Exception) -> "_Refusal":
        is_expected = isinstance(error, UserError | OSError)
        reason = str(error) if is_expected else f"{type(error).__name__}: {error}"
        return cls(reason, isinstance(error, Damaged) or is_outage(error))


class _Seen(NamedTuple):
    """What a name stood for at one look: a model, or the reason why there is none."""

    target: Location
    model: Sighting | _Refusal


@dataclass(eq=False)
class _Slot:
    """The name of the model or of the ranker, and the model that answers for it."""

    name: Location
    overrides: Overrides
    held: HeldModel
    told: tuple[Location, str | None, bool] | None = None
    """The target, the identity and the kind of the last refusal that was reported."""

    def look(self) -> _Seen:
        target = without_links(self.name)
        try:
            with without_waiting():  # the next look comes sooner than an outage ends
                return _Seen(target, look_at(target))
        except Exception as error:  # whatever the files hold, the server goes on
            return _Seen(target, _Refusal.of(error)._replace(is_incomplete=True))

    def holds(self, seen: _Seen) -> bool:
        return isinstance(seen.model, Sighting) and seen.model.identity == self.held.identity

    def is_news(self, seen: _Seen, refusal: _Refusal) -> bool:
        """Note a refusal, and say whether it is to be reported. The stages of one slow copy count as one."""
        identity = seen.model.identity if isinstance(seen.model, Sighting) else None
        before, self.told = self.told, (seen.target, identity, refusal.is_incomplete)
        if before is None:
            return True
        target, earlier_identity, was_incomplete = before
        is_same_model = identity == earlier_identity or None in (identity, earlier_identity)
        return not (target == seen.target and is_same_model and was_incomplete == refusal.is_incomplete)


@dataclass
class _Failure:
    """An attempt that left a slot behind its name. It is repeated once the files change, or after a wait."""

    seen: list[_Seen]
    refusals: dict[_Slot, _Refusal]
    wait_seconds: float
    at: float


class LiveService:
    """The `Service` of the model, and perhaps the ranker, that two names stand for.

    A request reads `current` once and finishes on that service. Nothing may keep a service longer, or its memory
    would outlive a swap.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        ranker: str | os.PathLike[str] | None = None,
        *,
        code: Sequence[str] = (),
        overrides: Overrides = (),
        ranker_overrides: Overrides = (),
        limits: Limits | None = None,
        candidates: int = DEFAULT_CANDIDATES,
        ranker_item: str | None = None,
        device: str = "cpu",
        in_place: bool = False,
        poll_seconds: float = POLL_SECONDS,
        report: Callable[[str], None] = say,
    ) -> None:
        """Load, check and warm the models, or raise UserError. `report` is told of each swap and each refusal.

        `code` is run now and never again. `in_place` maps large tables from the model's own files and not from a copy.
        `limits`, `candidates` and `ranker_item` are those of `Service`.
        """
        if not 0 < poll_seconds < math.inf:
            raise UserError("The time between two looks for another model should be more than 0 seconds.")
        plugins.load(code)
        self._service_options = limits, candidates, ranker_item
        self._device = device
        self._in_place = in_place
        self._poll_seconds = poll_seconds
        self._report = report
        self._slots: list[_Slot] = []
        self._failure: _Failure | None = None
        self._retired = Retired()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rayrec-swaps", daemon=True)
        self.num_swaps = 0
        self.num_refusals = 0
        try:
            self._add_slot(Location.of(model), overrides)
            if ranker:
                self._add_slot(Location.of(ranker), ranker_overrides)
            self.current = self._warmed([slot.held for slot in self._slots])
        except BaseException:
            self.stop()
            raise

    def start(self) -> None:
        """Begin to watch for other models."""
        freeze_garbage_collector()
        self._thread.start()

    def stop(self) -> None:
        """Stop watching, and delete the copies that no other server uses. `current` goes on answering."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)
        self._retired.release_copies()
        for slot in self._slots:
            slot.held.release_copy()

    def check(self) -> None:
        """Look once, and swap if there is another whole model. The thread that watches calls this."""
        with taking_short_turns():
            self._retired.free_unused()
            seen = [slot.look() for slot in self._slots]
        for slot, now in zip(self._slots, seen, strict=True):
            if slot.holds(now):
                slot.told = None
        wait_seconds = _FIRST_RETRY_SECONDS
        if (failure := self._failure) and failure.seen == seen:
            self._report_refusals(failure)  # only now, since files that are still changing may yet become a model
            if time.monotonic() < failure.at + failure.wait_seconds:
                return
            wait_seconds = 2 * failure.wait_seconds
            if any(refusal.is_incomplete for refusal in failure.refusals.values()):
                wait_seconds = min(wait_seconds, _LONGEST_RETRY_SECONDS)
        refusals = self._take_up(seen)
        self._failure = _Failure(seen, refusals, wait_seconds, time.monotonic()) if refusals else None

    def _watch(self) -> None:
        while not self._stopping.wait(self._poll_seconds):
            try:
                self.check()
            except OSError:  # the report or the temporary folder cannot be written to, which must not end the swaps
                continue

    def _add_slot(self, name: Location, overrides: Overrides) -> None:
        held = HeldModel(look_at(name), overrides, self._device, self._in_place)
        self._slots.append(_Slot(name, overrides, held))

    def _take_up(self, seen: list[_Seen]) -> dict[_Slot, _Refusal]:
        """Swap in as many of the new models as are whole and fit together. Returns why the others are refused."""
        refusals: dict[_Slot, _Refusal] = {}
        loaded: dict[_Slot, HeldModel] = {}
        for slot, now in zip(self._slots, seen, strict=True):
            if isinstance(now.model, _Refusal):
                refusals[slot] = now.model
            elif not slot.holds(now):
                try:
                    loaded[slot] = self._load(slot, now.model)
                except Exception as error:  # a plug-in's code may raise anything
                    refusals[slot] = _Refusal.of(error)
        choices = [[loaded[slot], slot.held] if slot in loaded else [slot.held] for slot in self._slots]
        for models in list(product(*choices))[:-1]:  # the last choice is what answers now
            changed = [slot for slot, model in zip(self._slots, models, strict=True) if model is not slot.held]
            try:
                with taking_short_turns():
                    service = self._warmed(models)
            except Exception as error:
                refusals = dict.fromkeys(changed, _Refusal.of(error)) | refusals
                continue
            self._swap(service, {slot: loaded.pop(slot) for slot in changed})
            refusals = {slot: refusal for slot, refusal in refusals.items() if slot not in changed}
            break
        for unused in loaded.values():
            with taking_short_turns():
                unused.free()
        return refusals

    def _load(self, slot: _Slot, sighting: Sighting) -> HeldModel:
        task, served_task = sighting.snapshot.manifest["config"]["task"], slot.held.model.config.task
        if task != served_task:
            raise UserError(f"It is a {task} model, and callers expect a {served_task} model. Start another server.")
        with taking_short_turns():
            return HeldModel(sighting, slot.overrides, self._device, self._in_place)

    def _warmed(self, models: Sequence[HeldModel]) -> Service:
        ranker = models[1].model if len(models) > 1 else None
        service = Service(models[0].model, ranker, *self._service_options)
        service.warm()
        return service

    def _swap(self, service: Service, changes: dict[_Slot, HeldModel]) -> None:
        earlier_version = self.current.version
        self._retired.add(self.current, [slot.held for slot in changes])
        self.current = service
        self.num_swaps += 1
        for slot, held in changes.items():
            slot.held = held
            slot.told = None
        sources = " and ".join(str(held.source) for held in changes.values())
        self._report(f"Swapped {earlier_version} for {service.version}, from {sources}.")

    def _report_refusals(self, failure: _Failure) -> None:
        for slot, seen in zip(self._slots, failure.seen, strict=True):
            if (refusal := failure.refusals.get(slot)) and slot.is_news(seen, refusal):
                self.num_refusals += 1
                self._report(f"Still serving {self.current.version}, and not what is in {slot.name}: {refusal.reason}")
