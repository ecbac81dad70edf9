"""Measure one row: a case at one size through one interface. The answers are checked before anything is raced."""

from contextlib import nullcontext
from functools import partial

from timing import seconds  # isort: skip

import blas
import footprint
import jax
import numpy as np
from case import Absent, Timed
from interfaces import IN_A_CHILD, INTERFACES

_SECONDS_EACH, _LONG_SECONDS = 0.2, 0.6
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 101


def _error(found, expected):
    """The largest error in any array, relative to that array's largest element. It is infinite for NaN."""
    found, expected = ([np.ravel(leaf) for leaf in jax.tree.leaves(tree)] for tree in (found, expected))
    if [len(leaf) for leaf in found] != [len(leaf) for leaf in expected]:
        return np.inf
    errors = [np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in zip(found, expected, strict=True)]
    return float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf))


def _mismatches(case, samples, answers, expected):
    """Compare every one of our answers with each peer's for the same sample."""
    found = [case.digest(answer) for answer in answers]
    expected = {name: [case.digest(answer) for answer in theirs] for name, theirs in expected.items()}
    if case.truth is not None:
        expected["the known answer"] = [case.truth(sample) for sample in samples]
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found)):
        yield "our answer is not finite"
        return
    for name, theirs in expected.items():
        error = max(_error(ours, theirs[lane % len(samples)]) for lane, ours in enumerate(found))
        if error > (tolerance := case.tolerance_for(name, samples[0])):
            yield f"differs from {name} by {error:.1e}, beyond {tolerance:.1e}"


def _ask(peers, samples):
    """Each peer's answers, the seconds of those that time themselves, and why the others are absent."""
    answers, own_times, absent = {}, {}, {}
    for name, peer in peers.items():
        try:
            with blas.one_thread():
                replies = [peer(sample) for sample in samples]
        except (Absent, ModuleNotFoundError) as reason:
            absent[name] = str(reason)
            continue
        if isinstance(replies[0], Timed):
            own_times[name], replies = sum(reply.seconds for reply in replies), [reply.answer for reply in replies]
        answers[name] = replies
    return answers, own_times, absent


def _race(ours, peers, samples):
    """The median warm seconds of our run, under the name None, and of each peer at its better number of threads."""

    def time_peer(peer, threads):
        with threads():
            return seconds(lambda: [peer(sample) for sample in samples])[0]

    timers = [(None, lambda: seconds(ours)[0], [])] + [
        (name, partial(time_peer, peer, threads), [])
        for name, peer in peers.items()
        for threads in (nullcontext, blas.one_thread)
    ]
    # They take turns, so that a slow spell of the machine falls on all. A long run is steady enough to time once.
    for _ in range(_MOST_ROUNDS):
        for _, timer, taken in timers:
            if sum(taken) < (_LONG_SECONDS if len(taken) < _FEWEST_ROUNDS else _SECONDS_EACH):
                taken.append(timer())
    best = {}
    for name, _, taken in timers:
        best[name] = min(best.get(name, np.inf), float(np.median(taken)))
    return best


def _first_call(call, interface):
    """Our first call's figures and answers. No peer has been imported yet, so the memory is ours alone."""
    first, output = seconds(call.run)
    in_a_child = interface in IN_A_CHILD
    figures = {
        "first_seconds": first,
        "process_mb": footprint.child_peak() if in_a_child else footprint.process_peak(),
        "call_mb": None if in_a_child else footprint.call_peak(call.run),
        "device_mb": None if in_a_child else footprint.device_peak(),
        "result_mb": sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(output)) / 1e6,
    }
    return figures, call.answers(jax.device_get(output))


def heading(case, size, interface):
    """What a row holds even if it fails."""
    return {"case": case.name, "size": size, "shape": dict(case.sizes[size]), "interface": interface}


def measure(case, size, interface):
    """The row, as plain values. First-call time and memory are its own only in a new process."""
    rng = np.random.default_rng(0)
    call = INTERFACES[interface](case, lambda: case.data(rng, **case.sizes[size]))
    figures, answers = _first_call(call, interface)
    expected, times, absent = _ask(case.peers, call.samples)
    row = heading(case, size, interface) | {"absent": absent, "checked": bool(expected or case.truth)}
    if mismatches := list(_mismatches(case, call.samples, answers, expected)):
        return row | {"failure": "; ".join(mismatches)}

    times |= _race(call.run, {name: case.peers[name] for name in expected if name not in times}, call.samples)
    rates = {
        name: float(sum(map(case.work, done))) / times[name] for name, done in (expected | {None: answers}).items()
    }
    warm, rate = times[None], rates.pop(None)
    ratios = {name: rate / theirs for name, theirs in rates.items()}
    against = min(ratios, key=ratios.get, default=None)
    return {
        **row,
        **figures,
        "failure": None,
        "lanes": len(answers),
        "warm_seconds": warm,
        "compile_seconds": max(figures["first_seconds"] - warm, 0.0),
        "rate": rate,
        "unit": case.unit,
        "ratios": ratios,
        "against": against,
        "ratio": ratios.get(against),
        "target": case.target(size, interface) if ratios else None,
    }
