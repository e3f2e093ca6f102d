"""The restore of a checkpoint, which finds the script's own objects by their paths."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from rlcore._base.checks import UsageError
from rlcore._persist import names, nodes, pickling, values
from rlcore._persist.baseline import Baseline, form_of
from rlcore._persist.capturing import Capture
from rlcore._persist.filling import fill
from rlcore._persist.nodes import SKIP, State, tag_of_node
from rlcore._persist.restoring import Restorer
from rlcore._persist.values import MISSING, Kind, Variable


class TrackedRestorer(Restorer):
    """Restores what a `TrackedCapture` took: call `root` for each root, and then `finish`.

    Args:
        baseline: What this script made.
        roots: The objects that the paths in the document start from.
    """

    NOTES = (*Restorer.NOTES, "_memos")
    _is_whole = False

    def __init__(self, document: State, baseline: Baseline, roots: Mapping[str, object]) -> None:
        super().__init__(document)
        self.baseline, self.roots, self.has_paths = baseline, roots, document["has paths"]
        self._memos: dict[Hashable, Callable[[], dict[int, object]]] = {}
        for name, root in roots.items():
            self.restored[name] = self.restored[name,] = root

    def _find(self, label: Hashable) -> Any:
        return self.baseline.find(label, self.roots) if type(label) is tuple else MISSING

    def root(self, name: str) -> None:
        """Restore one of the roots itself, since the script holds on to it."""
        root, node = self.roots[name], self.tree["roots"][name]
        if tag_of_node(node) == "same":
            node = self.labelled.get(node["state"], SKIP)
        self.filled.pop(id(root), None)
        restored = super().value(root, node, is_own=True)
        if restored is not root and hasattr(root, "shape"):
            raise ValueError(f"it can't take the saved array, of shape {np.shape(restored)}")

    def finish(self) -> None:
        """Restore the closures and globals that changed, and the pickles that no root led to."""
        for first, node, *others in self.tree["variables"]:
            path = next((path for path in (first, *others) if path[0] in self.roots), first)
            variable = self.baseline.variable_of.get((id(self._find(path[:-1])), path[-1]))
            if variable is not None and not nodes.is_skip(node):
                old = variable.get()
                self._assign(variable, self.value(None if old is MISSING else old, node))
        for node in self.tree["spare"]:
            if tag_of_node(node) and self._find(node.get("label")) is not MISSING:
                self.value(None, node)
        self._replace_stale()

    def _assign(self, variable: Variable, value: object) -> None:
        if (old := variable.get()) is not value and variable.name == "__self__":
            method = variable.holder  # It can't be given another object, so it is made anew.
            self.restored[self.baseline.originals[id(method)].path] = getattr(
                value, method.__name__
            )
        elif old is not value:
            variable.set(value)

    def _replace_stale(self) -> None:
        """Where an object could not be changed in place, give those that hold it the new one."""
        new: dict[int, object] = {}
        for _ in range(2):  # The second round is for the methods that the first has made.
            pairs = ((self._find(label), value) for label, value in self.restored.items())
            new |= {
                id(old): value for old, value in pairs if old is not value and old is not MISSING
            }
            for followed in self.baseline.variables if new else ():
                if id(old := followed.variable.get()) in new:
                    self._assign(followed.variable, new[id(old)])
        for holder in (original.value for original in self.baseline.originals.values() if new):
            if type(holder) in (list, dict):
                for key, old in [*values.items_of(holder)]:
                    if id(old) in new and values.kind_of(old) is Kind.CODE:
                        holder[key] = new[id(old)]  # type: ignore[index]
            elif values.kind_of(holder) in (Kind.OBJECT, Kind.PART):
                for name, old in values.attributes(holder).items():
                    if id(old) in new and values.kind_of(old) is Kind.CODE:
                        object.__setattr__(holder, name, new[id(old)])

    def apart(self, part: object, document: State) -> object:
        inner = TrackedRestorer(document, self.baseline, {"part": part})
        inner.overruled, inner.replayed = self.overruled, self.replayed
        inner.root("part")
        inner.finish()
        return part

    def value(self, current: Any, node: Any, is_own: bool = False) -> Any:
        if tag_of_node(node) and type(label := node.get("label")) is tuple:
            # A path is missing if the script has changed, or its lanes have moved to workers.
            found = self._find(label)
            current, is_own = (
                current if found is MISSING or id(found) in self.filled else found,
                True,
            )
        return super().value(current, node, is_own)

    def may_fill(self, value: object, is_own: bool) -> bool:
        is_scripts = self.has_paths and value in self.baseline
        is_root = any(value is root for root in self.roots.values())
        return (is_own or not (is_scripts or is_root)) and super().may_fill(value, is_own)

    def referred(self, current: Any, label: Hashable) -> Any:
        if type(label) is not tuple or label in self.restored or label in self.labelled:
            return super().referred(current, label)
        found = self._find(label)
        if found is MISSING and current is None:
            raise UsageError(f"It refers to {'.'.join(map(str, label))}, which the script lacks.")
        if found is not current and values.kind_of(found) is Kind.CODE and values.is_command(found):
            raise UsageError(f"It would put {found!r} where the script did not, and is not signed.")
        return current if found is MISSING else found

    def build(self, current: Any, node: Any, label: Hashable, is_own: bool) -> Any:
        if tag_of_node(node) == "pickle":
            return self._unpickled(current, node["state"], label, is_own)
        if tag_of_node(node) == "inside":
            pickle, number = node["state"]
            self.value(None, pickle)
            return self._memos[pickle["state"]]()[number]
        return super().build(current, node, label, is_own)

    def _unpickled(self, current: Any, pickled: object, label: Hashable, is_own: bool) -> Any:
        if not isinstance(pickled, nodes.Pickled):
            raise TypeError("a pickle is expected")

        def resolve(node: State) -> Any:
            is_stored = tag_of_node(node) != "same" or node["state"] in self.labelled
            found = MISSING if is_stored else self._find(node["state"])
            return self.value(None, node) if found is MISSING else found

        self.keep(label if is_own else None, current)
        try:
            value, memo = pickling.load(pickled, resolve)
        except Exception as error:  # Unpickling runs the value's own code.
            raise UsageError(f"Its {pickled.name} can't be unpickled: {error}") from error
        self._memos[label] = functools.cache(memo.copy)
        is_alike = is_own and type(current) is type(value) and self.may_fill(current, True)
        return current if is_alike and fill(current, value) else value

    def models_for(self, node: State, name: str) -> list[object]:
        return [self._find(node.get("like")), *self.baseline.of_class(name)]

    def part(self, current: Any, node: State, label: Hashable, is_own: bool) -> Any:
        was_whole = self._is_whole
        self._is_whole = getattr(current, "_restored_whole", was_whole)
        try:
            part = super().part(None if "like" in node else current, node, label, is_own)
            # What its own `load_state_dict` has set of the script's settings is put back.
            settings = {} if self._is_whole else self._scripts_settings(part, node)
        finally:
            self._is_whole = was_whole
        for key, value in settings.items():
            if values.is_optimizer(part):
                group, name = key.split(" ", 1)
                part.param_groups[int(group)][name] = value
            else:
                object.__setattr__(part, names.attribute_for(type(part), key), value)
        return part

    def attributes(self, owner: object, state: Mapping[str, Any]) -> None:
        settings = self._scripts_settings(owner, state)
        super().attributes(owner, {key: node for key, node in state.items() if key not in settings})
        for key, value in settings.items():
            object.__setattr__(owner, names.attribute_for(type(owner), key), value)

    def _scripts_settings(self, owner: object, state: Mapping[str, Any]) -> State:
        """The script's values for the settings that the run left alone. An env keeps none."""
        if (original := self.baseline.originals.get(id(owner))) is None:
            return {}
        marks = {k: v for k, v in state.get(nodes.UNCHANGED, {}).items() if k in original.holds}
        settings = {key: original.holds[key] for key, form in marks.items() if form is None}
        if not self._is_whole:
            for key, form in marks.items():
                now = original.forms.get(key) or form_of(original.holds[key])
                if form not in (None, now):
                    raise UsageError(f"{_attribute(owner, key)} was {form}, and is now {now}.")
            return settings
        built = {k: Capture().tree_of(v) for k, v in settings.items() if values.is_setting(v)}
        differing = [key for key, node in built.items() if not nodes.equal(node, state.get(key))]
        tables = state.get(nodes.BUILT, {}).items()
        differing += [key for key, mark in tables if original.fingerprints.get(key, mark) != mark]
        is_library = names.is_library(type(owner))  # Its private attributes are not the script's.
        self.overruled += [
            _attribute(owner, k) for k in differing if not (is_library and k[0] == "_")
        ]
        return {}


def _attribute(owner: object, key: str) -> str:
    cls: type = type(owner)
    return f"{cls.__name__}.{names.attribute_for(cls, key)}"
