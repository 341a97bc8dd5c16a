"""The scheduler, with rounds in the place of decode steps.

The host plans a round before it knows how many drafts the last one kept. So `Seat.fed` counts one token for each
unread round, `Seat.unsure` the drafts that may come on top, and a seat holds pages for both.
"""

from typing import Any

from research.engine.request import Request, RoundCount
from research.engine.scheduler import Plan, Scheduler, Seat, Share
from research.engine.speculation.batch import REACHED
from research.engine.speculation.length import DraftLength, Load


class RoundScheduler(Scheduler):
    def __init__(self, length: DraftLength, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._length, self._drafts = length, 0
        length.pause()

    def plan(self) -> Plan | None:
        lengths = [seat.fed for seat in self.seats.values() if seat.fed >= seat.prefill]
        load = Load.of(lengths) if lengths else None
        self._drafts = self._length.choose(load) if load else 0
        plan = super().plan()
        if load and plan and plan.drafts is not None:
            sampling = tuple(map(any, zip(*map(_costly_settings, plan.shares), strict=True)))
            self._length.dispatched(load, plan.drafts, (len(plan.spans), sampling))
        else:
            self._length.pause()
        return plan

    def record(self, plan: Plan, tokens: list[Any]) -> list[Request]:
        advanced = super().record(plan, tokens)
        if plan.drafts is not None:
            self._length.read([request.rounds[-1] for request in advanced if request.rounds])
        return advanced

    def _reach(self, seat: Seat) -> int:
        return min(seat.fed + seat.unsure + self._drafts + 1, seat.request.tokens_needed)

    def _decode(self, seats: list[Seat]) -> Plan | None:
        stops = [self._reach(seat) for seat in seats]
        if (plan := super()._decode(seats)) is None:
            return None
        for i, (seat, span) in enumerate(zip(seats, plan.spans, strict=True)):
            if span.tokens[0] >= 0:  # The prompt's last token, which the drafter has no note for.
                plan.spans[i] = span._replace(stop=span.start + 1)
            else:
                plan.spans[i] = span._replace(start=REACHED, stop=stops[i])
            seat.unsure += self._drafts
        return plan._replace(drafts=self._drafts)

    def _take(self, plan: Plan, seat: Seat, output: Any) -> None:
        if plan.drafts is None:
            return super()._take(plan, seat, output)
        (drafted, kept, *tokens), request = output, seat.request
        if request.ids:  # The first token counts as the prompt's.
            request.rounds.append(RoundCount(plan.drafts, drafted, kept - 1))
        request.ids += tokens[:kept]
        seat.fed += kept - 1
        seat.unsure -= plan.drafts


def _costly_settings(share: Share) -> tuple[bool, bool]:
    sampling = share.seat.request.sampling
    return bool(sampling.temperature), bool(sampling.top_k or sampling.top_p)
