"""Verifies an op's candidates on a real call, and times them."""

from ..gates import Admission
from ..hooks import HostHooks
from ..op import Call
from .bit_exact import ExactSelection
from .large_calls import StripSelection, share_for_strip
from .rehearsal import Rehearsal
from .selection import Selection


def selection_for(admission: Admission, call: Call, hooks: HostHooks) -> Selection:
    if admission.op.probe is None:
        return ExactSelection(admission, call, hooks)
    if admission.op.rehearsal is not None:
        return Rehearsal(admission, call, hooks)
    return (StripSelection if share_for_strip(admission.op, admission.traits) else Selection)(admission, call, hooks)
