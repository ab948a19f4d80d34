"""From the text of a spec to its intent and plan, without the engine."""

from poolform.stacks.plan import Preview, make_plan
from poolform.stacks.proposal import Wish, propose
from poolform.stacks.rollout import finished
from poolform.stacks.state import State, blank
from tests.blueprints import read

NOTHING = blank()


def desire(text, before=NOTHING):
    proposed = propose(before, Wish(read(f"gcp: {{project: acme-ml}}\n{text}")))
    return proposed.with_intent(finished(proposed.intent))


def plan(text, before=NOTHING):
    return make_plan(State(before), desire(text, before), Preview(), None, None)
