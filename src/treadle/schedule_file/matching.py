"""Goes between a kernel and the entries of a file: which of them are for it, and the entry that its binary makes."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterator, Sequence

from treadle.abi.options import Options
from treadle.abi.summary import ScheduleSummary
from treadle.abi.wishes import Lock, LoopRows, Row, Settings, Wishes, names_of
from treadle.ir import Function
from treadle.schedule_file import mistakes
from treadle.schedule_file.lock import digest_of_launch, digest_of_plan
from treadle.schedule_file.mistakes import ScheduleNotUsed
from treadle.schedule_file.source import definitions_of, name_defined_in, statements_of, texts_of
from treadle.schedule_file.tables import ScheduleFileError


def _name_of(function: Function) -> str:
    return function.span.function if function.span else function.name


def is_for_same_launches(old: Wishes, new: Wishes) -> bool:
    """`new` was made from a kernel, so its `when` names every option that does not have its default."""
    if (old.kernel, old.target, old.widths, old.cautious) != (new.kernel, new.target, new.widths, new.cautious):
        return False
    conditions, facts = dict(old.when), dict(new.when)
    return facts.items() <= conditions.items() <= (vars(Options()) | facts).items()


def chosen_for(function: Function, target: str, facts: Settings, entries: Sequence[Wishes]) -> tuple[Wishes, ...]:
    """Those of a file's entries that are for this kernel with these `facts`, the most particular first."""
    name, known = _name_of(function), {**vars(Options()), **dict(facts)}
    named = [entry for entry in entries if entry.kernel == name]
    definitions = definitions_of(function) if named else []
    texts = texts_of(definitions)
    changes = {entry: _changes(_saved_texts(entry, texts), texts) for entry in named}
    # A parameter that a changed kernel no longer has is part of that change, which has a better message.
    differences = {entry: [*_differences(entry, target, known, bool(changes[entry]))] for entry in named}
    fitting = [entry for entry in named if not differences[entry]]
    mistakes.warn_of_file(entries)
    if not fitting:
        others = ", ".join(dict.fromkeys(entry.kernel for entry in entries))
        nearest = min(differences.values(), key=len) if named else [f"for {others}"]
        why = ", and ".join(nearest)
        warnings.warn(f"{name} gets the default schedule: {entries[0].origin} is {why}", ScheduleNotUsed, stacklevel=1)
        return ()
    for entry in entries:
        if entry.kernel == name and not changes[entry]:
            mistakes.warn_of_conditions(entry, known)
        elif entry.kernel != name and entry.kernel.strip().lower() == name.lower():
            mistakes.warn(entry, f"does not apply to {name}, which is spelt otherwise")
    fitting = _up_to_date(fitting, changes)
    fitting.sort(key=lambda entry: (-len(entry.when), entry.widths is None))
    statements = tuple(statements_of(definitions).items())
    return tuple(with_valid_lock(entry, facts)._replace(statements=statements) for entry in fitting)


def with_valid_lock(entry: Wishes, facts: Settings) -> Wishes:
    """A lock is for just one launch, even in an entry that has been widened. And where they differ, wishes win."""
    if entry.lock is None or entry.lock.launch != digest_of_launch(entry, facts):
        return entry._replace(lock=None)
    if entry.lock.wishes != digest_of_plan(entry):
        mistakes.warn(entry, "has an edited `plan`, so its `lock` is ignored: delete that, or save the schedule again")
        return entry._replace(lock=None)
    return entry


def _up_to_date(entries: list[Wishes], changes: dict[Wishes, str]) -> list[Wishes]:
    """An entry for another version of the kernel is an error, unless one has been saved for this version too."""
    current = [entry for entry in entries if not changes[entry]]
    for entry in entries:
        if changes[entry] and any(other.source for other in current):
            mistakes.warn(entry, "is passed over: it was saved for another version of the kernel")
        elif changes[entry]:
            raise ScheduleFileError(
                f"{entry.origin}: the kernel {entry.kernel} has changed since this schedule was saved:\n"
                f"{changes[entry]}\nSave the schedule again, or tune it again."
            )
    return current


def _saved_texts(entry: Wishes, texts: dict[str, str]) -> dict[str, str]:
    """The entry's source. A function under a misspelt key is known by its `def`, and so is still compared."""
    saved = {}
    for key, text in entry.source:
        defined = name_defined_in(text)
        if key not in texts and defined in texts and not re.fullmatch(rf"{defined} \d+", key):
            mistakes.warn(entry, f"has the source of `{defined}` under the key `{key}`")
            saved[defined] = text
        else:
            saved[key] = text
    return saved


def _differences(entry: Wishes, target: str, facts: dict[str, object], skip_unknown: bool) -> Iterator[str]:
    actual = {"the target": target, **facts}
    for key, value in (("the target", entry.target), *entry.when):
        if key not in actual:
            if not skip_unknown:
                yield f"for a kernel that has `{key}`"
        elif actual[key] != value:
            yield f"for {key} {value!r}, not {actual[key]!r}"


def _changes(then: dict[str, str], now: dict[str, str]) -> str:
    """A function that only one side has was not reached there, or its caller shows the change."""
    lines = []
    for name in (name for name in then if name in now and then[name] != now[name]):
        lines.append(f"  in {name}:")
        for line in difflib.ndiff(then[name].splitlines(), now[name].splitlines()):
            if line[0] in "-+":
                lines.append(f"    {'was:' if line[0] == '-' else 'now:'} {line[2:].strip()}")
    return "\n".join(lines)


def wishes_of(function: Function, target: str, facts: Settings, summary: ScheduleSummary) -> Wishes:
    """The entry that asks for exactly the schedule in `summary`."""
    definitions = definitions_of(function)
    statements, loops = statements_of(definitions), []
    loop_names = names_of(((loop.role, loop.span) for loop in summary.loops), statements)
    for loop, loop_name in zip(summary.loops, loop_names, strict=True):
        names = names_of(((step.op, step.span) for step in loop.steps), statements)
        rows = (Row(name, s.stage, s.cluster) for name, s in zip(names, loop.steps, strict=True) if s.listed)
        loops.append(LoopRows(loop_name, tuple(rows)))
    entry = Wishes(
        kernel=_name_of(function),
        target=target,
        when=facts,
        widths=summary.widths,
        cautious=summary.failures or False,
        plan=summary.settings,
        loops=tuple(loops),
        source=tuple(texts_of(definitions).items()),
        statements=tuple(statements.items()),
    )
    plan = summary.plan.renamed(names_of(summary.sites, statements).__getitem__)
    return entry._replace(lock=Lock(plan, digest_of_plan(entry), digest_of_launch(entry, facts)))
