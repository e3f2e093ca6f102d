"""What kind of thing an object is, what it holds, and the one walk over all that it holds.

Capturing, restoring, copying and comparing all go by this module.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import enum
import functools
import inspect
import io
import random
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from rlcore._persist import names
from rlcore._persist.standard import CHANGEABLE, CODECS

if TYPE_CHECKING:
    from torch import Tensor, nn

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = list, tuple, dict, set, frozenset, deque
WEAK_TABLES = weakref.WeakKeyDictionary, weakref.WeakValueDictionary
CONSTANT_BYTES = 1 << 20
"""A read-only array of this size is shared by copies, and stored once."""
MISSING: Any = object()
"""Stands for an attribute or a variable that has no value."""


class Kind(enum.Enum):
    """What an object is, which decides how it is copied and stored."""

    VALUE = "It never changes, like a number, a string, a date or an enum's member."
    ARRAY = "An array or a dense tensor of numbers."
    GENERATOR = "A random generator."
    CONTAINER = "A list, dict, set or the like, or a subclass of a built-in type."
    SPACE = "A Gymnasium space: a setting, whose only state is its generator."
    OBJECT = "It is no more than its attributes."
    PART = "It has a state_dict() and a load_state_dict()."
    CODE = "A function, method or class, or a constant such as a dtype. It comes from the script."
    HANDLE = "A file, lock, connection, logger, window or module. It is not state."
    SIMULATOR = "It holds state that neither its attributes nor a pickle show."
    OPAQUE = "Anything else. Python's own protocol copies and pickles it."


NEVER_STORED = Kind.CODE, Kind.HANDLE
"""The kinds that come from the script."""
_CODE = (
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, type),
    *(property, functools.cached_property, staticmethod, classmethod, np.dtype, inspect.Signature),
)
_NESTING = Kind.CONTAINER, Kind.OBJECT
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_GENERATOR_BASES = "numpy.random.bit_generator.BitGenerator", "torch._C.Generator"
_HANDLES = (
    *("_thread", "threading", "socket", "ssl", "sqlite3", "subprocess", "multiprocessing", "mmap"),
    *("concurrent", "asyncio", "weakref", "logging", "tempfile", "contextvars", "_contextvars"),
    *("tqdm", "rich", "matplotlib", "wandb", "mlflow", "tensorboard", "tensorboardX", "ray"),
    *("torch.utils.tensorboard", "gymnasium.envs.registration", "h5py", "filelock"),
)
_HANDLE_BASES = "builtins.module", "random.SystemRandom", "_csv.writer", "csv.DictWriter"
_DISPLAYS = "Surface", "Clock", "Font", "Window", "Sound"
# The standard library's modules whose objects are no more than their attributes.
_PLAIN_MODULES = "types", "argparse", "collections", "statistics", "queue"
_PICKLING = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__"
_MADE_ONLY_IN_C = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION


def kind_of(value: object) -> Kind:
    """The kind of `value`."""
    kind = kind_of_class(type(value))  # type: ignore[arg-type]
    if kind is not Kind.ARRAY:
        return kind
    array: Any = value
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            return Kind.CONTAINER if array.dtype == object else Kind.OPAQUE
        return kind
    is_special = is_lazy(array) or array.is_nested or array.is_quantized or array.is_meta
    is_dense = array.layout is sys.modules["torch"].strided
    return kind if is_dense and not is_special and "float8" not in str(array.dtype) else Kind.OPAQUE


@functools.cache
def kind_of_class(cls: type) -> Kind:
    """The kind of the objects of `cls`, as far as their class decides it."""
    module = f"{getattr(cls, '__module__', 'builtins')}."
    if cls in CHANGEABLE:
        return Kind.CONTAINER
    if cls in SCALARS or cls in CODECS or issubclass(cls, np.generic | enum.Enum):
        return Kind.VALUE
    if cls in (np.ndarray, np.memmap) or _extends(cls, "torch.Tensor"):
        return Kind.ARRAY
    if issubclass(cls, _CODE) or _extends(cls, "torch.dtype", "torch.device"):
        return Kind.CODE
    if _is_handle(cls, module):
        return Kind.HANDLE
    if cls in _GENERATORS or _extends(cls, *_GENERATOR_BASES):
        return Kind.GENERATOR
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return Kind.PART
    if issubclass(cls, (*CONTAINERS, int, float, str, bytes)):
        return Kind.CONTAINER
    if _extends(cls, "gymnasium.spaces.space.Space"):
        return Kind.SPACE
    if is_foreign_env(cls):  # Its pickle may hold only its constructor's arguments.
        return Kind.OBJECT
    if any(names.package_of(base) in names.SIMULATORS for base in cls.__mro__):
        return Kind.SIMULATOR
    if hides_state(cls):
        return Kind.CODE if "__call__" in dir(cls) else Kind.OPAQUE
    if module.partition(".")[0] in sys.stdlib_module_names:
        return Kind.OBJECT if module[:-1] in _PLAIN_MODULES else Kind.OPAQUE
    is_plain = names.is_ours(cls) or dataclasses.is_dataclass(cls) or not pickles_itself(cls)
    return Kind.OBJECT if is_plain else Kind.OPAQUE


def _extends(cls: type, *bases: str) -> bool:
    """`issubclass`, by name, so that no library has to be imported."""
    return any(f"{getattr(b, '__module__', '')}.{b.__name__}" in bases for b in cls.__mro__)


def _is_handle(cls: type, module: str) -> bool:
    if issubclass(cls, io.IOBase):
        return not issubclass(cls, io.StringIO | io.BytesIO)
    if module.startswith("pygame."):
        return cls.__name__ in _DISPLAYS
    is_listed = module.startswith(tuple(f"{package}." for package in _HANDLES))
    return is_listed or _extends(cls, *_HANDLE_BASES)


def is_foreign_env(cls: type) -> bool:
    """Whether `cls` is an env or a wrapper of Gymnasium's or PettingZoo's."""
    return hasattr(cls, "unwrapped") and hasattr(cls, "step") and not hasattr(cls, "state_space")


def pickles_itself(cls: type) -> bool:
    """Whether `cls` defines how its objects are copied or pickled."""
    return any(name in vars(base) for base in cls.__mro__[:-1] for name in _PICKLING)


def hides_state(cls: type) -> bool:
    """Whether objects of `cls` hold more than their attributes, as those written in C do."""
    maker: object = cls.__new__
    is_plain = maker is object.__new__ or issubclass(cls, types.SimpleNamespace)
    if isinstance(maker, types.BuiltinFunctionType) and not is_plain:
        return True
    return bool(cls.__flags__ & _MADE_ONLY_IN_C)  # As iterators are.


def is_only_attributes(cls: type) -> bool:
    """Whether a class that says how it is pickled is a user's, with nothing but attributes."""
    return not (names.is_library(cls) or hides_state(cls))


def can_be_built(cls: type) -> bool:
    """Whether an unsigned file may make an object of `cls` from its attributes.

    Cleaning up after it must run no code, and a library's callable could be given any command.
    """
    runs_commands = "__call__" in dir(cls) and is_command(cls)
    is_native = hides_state(cls) and kind_of_class(cls) is not Kind.CONTAINER
    return not (runs_commands or is_native or hasattr(cls, "__del__"))


def is_command(value: object) -> bool:
    """Whether `value` is a library's function. Only a signed file may move one to a new place."""
    return callable(value) and names.is_library(value) and not names.is_ours(value)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is a torch tensor, without importing torch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_module(value: object) -> TypeGuard[nn.Module]:
    """Whether `value` is a torch module, without importing torch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def is_lazy(value: object) -> bool:
    """Whether `value` is a torch layer or weight that takes its shape at its first use."""
    return hasattr(type(value), "cls_to_become")


def is_optimizer(value: object) -> bool:
    """Whether `value` is a torch optimiser, without importing torch."""
    return _extends(type(value), "torch.optim.optimizer.Optimizer")


def is_frozen(value: object) -> bool:
    """Whether `value` is a frozen dataclass."""
    return bool(getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False))


def is_setting(value: object) -> bool:
    """Whether `value` can't change: a number, a string or the like, or a tuple of them."""
    if type(value) is tuple:
        return all(map(is_setting, value))
    return kind_of(value) is Kind.VALUE


def is_same_setting(a: object, b: object) -> bool:
    """Whether two values are one, or are equal settings. 1 and 1.0 differ, and NaN equals NaN."""
    return a is b or (type(a) is type(b) and is_fixed(a) and repr(a) == repr(b))


def is_fixed(value: object) -> bool:
    """Whether `value` is a setting, or a frozen record of them, as a schedule is."""
    if is_frozen(value) and kind_of(value) is Kind.OBJECT:
        return all(map(is_fixed, attributes(value).values()))
    return is_setting(value)


def is_constant(value: object) -> bool:
    """Whether `value` is a large array that is read-only, as is whatever it is a view of."""
    if not isinstance(value, np.ndarray) or value.nbytes < CONSTANT_BYTES or value.dtype.hasobject:
        return False
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return True


def shows_foreign_memory(value: object) -> bool:
    """Whether `value` is a writeable array whose memory belongs to a simulator."""
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return False
    while isinstance(value, np.ndarray):
        value = value.base
    return value is not None and kind_of(value) in (Kind.OPAQUE, Kind.SIMULATOR)


def is_being_read(value: object) -> TypeGuard[io.IOBase]:
    """Whether `value` is a file that is open to be read, so that its position is state."""
    file: Any = value
    return issubclass(type(file), io.IOBase) and not file.closed and not file.writable()


def weak_target(value: Any) -> Any:
    """What a plain weak reference or a proxy leads to. It is None for anything else."""
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return value.__repr__.__self__
    return value() if type(value) is weakref.ref else None


def factory_of(container: object) -> Any:
    """What makes the missing entries of a defaultdict. It is None for anything else."""
    return container.default_factory if isinstance(container, defaultdict) else None


def attributes(owner: object) -> dict[str, Any]:
    """An object's instance attributes, slots included."""
    found = dict(getattr(owner, "__dict__", ()))
    for name in _slots(type(owner)):  # type: ignore[arg-type]
        if (value := getattr(owner, name, MISSING)) is not MISSING:
            found[name] = value
    return found


def layers_attributes(layer: object) -> dict[str, Any]:
    """A torch module's attributes, less those that every module has."""
    torchs = _torchs_attributes()
    return {name: value for name, value in vars(layer).items() if name not in torchs}


@functools.cache
def _torchs_attributes() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module())) | {"_compiled_call_impl"}


@functools.cache
def _slots(cls: type) -> tuple[str, ...]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(n for own in members for n, m in own if isinstance(m, types.MemberDescriptorType))


class Variable:
    """A closure's variable, a global, a class's attribute, or something else that code holds.

    Args:
        holder: A cell, a dict of globals, or the object that has it as an attribute.
    """

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name = holder, name

    @property
    def key(self) -> Hashable:
        """A key that is equal for every function that shares this variable."""
        return id(self.holder), self.name

    def get(self) -> Any:
        """Its value, or `MISSING`."""
        try:
            if isinstance(self.holder, types.CellType):
                return self.holder.cell_contents
            if isinstance(self.holder, dict):
                return self.holder[self.name]
        except (ValueError, KeyError):  # It is not assigned yet.
            return MISSING
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.name, MISSING)
        return getattr(self.holder, self.name, MISSING)

    def set(self, value: object) -> None:
        """Assign to it, unless it is one that can't be, such as a method's object."""
        is_class_attribute = isinstance(self.holder, type) and not self.name.startswith("__")
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif isinstance(self.holder, types.FunctionType) or is_class_attribute:
            setattr(self.holder, self.name, value)
        elif is_tensor(self.holder):  # It is the gradient, which files hold on the CPU.
            self.holder.grad = value.to(self.holder.device) if is_tensor(value) else None
        elif isinstance(self.holder, functools.partial):
            own = {n: getattr(self.holder, n) for n in ("func", "args", "keywords", "__dict__")}
            self.holder.__setstate__(tuple((own | {self.name: value}).values()))  # type: ignore[attr-defined]


def variables_of(code: object) -> list[Variable]:
    """What a function, method, class or module holds. A library's globals are left out."""
    if isinstance(code, types.FunctionType):
        closed, loaded = _names_in(code.__code__)
        found = list(map(Variable, code.__closure__ or (), closed))
        found += [Variable(code, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")]
        return found if names.is_library(code) else found + _globals(code.__globals__, loaded)
    if isinstance(code, type | types.ModuleType):
        if names.is_library(code) or isinstance(code, enum.EnumType):
            return []
        if isinstance(code, types.ModuleType):
            public = [name for name in vars(code) if not name.startswith("__")]
            return [] if names.is_released(code) else _globals(vars(code), public)
        own = (k for k, v in vars(code).items() if not k.startswith(("__", "_abc_")) or callable(v))
        bases = {f"@base {base.__name__}": base for base in code.__bases__}
        inherited = _globals(bases | {"__name__": code.__module__}, bases)
        return [Variable(code, name) for name in own] + inherited
    held = "__self__", "__func__", "func", "args", "keywords", "fget", "fset"
    return [Variable(code, name) for name in held if hasattr(code, name)]


def _globals(namespace: dict[str, Any], used: Iterable[str]) -> list[Variable]:
    """These globals, less the functions, classes and modules of other released packages."""
    own = str(Variable(namespace, "__name__").get()).partition(".")[0]

    def leads_away(variable: Variable) -> bool:
        if not isinstance(value := variable.get(), types.FunctionType | types.ModuleType | type):
            return False
        is_own = names.package_of(value) == own and not isinstance(value, types.ModuleType)
        return names.is_released(value) and not is_own

    return [each for name in used if not leads_away(each := Variable(namespace, name))]


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a function's closure and of its globals. Nothing else reads code objects."""
    steps = dis.get_instructions(code)
    used = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    for inner in filter(inspect.iscode, code.co_consts):
        used += _names_in(inner)[1]
    return code.co_freevars, tuple(dict.fromkeys(used))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """A container's items, each with its key or index."""
    if isinstance(container, dict):
        return container.items()
    if isinstance(container, CONTAINERS):
        return enumerate(container)
    return enumerate(container.flat) if type(container) is np.ndarray else ()


class Place:
    """Where a value was found: under which key of which other place's value.

    Attributes:
        depth: How many containers and plain objects lie between it and the nearest part or code.
        scope: Whatever a walker wants to pass down. By default it is the parent's.
    """

    __slots__ = ("depth", "key", "kind", "parent", "scope", "value")

    def __init__(
        self, value: Any, key: Any = "", parent: Place | None = None, scope: Any = None
    ) -> None:
        self.value, self.key, self.parent, self.kind = value, key, parent, kind_of(value)
        self.depth: int = parent.depth + 1 if parent and parent.kind in _NESTING else 0
        self.scope: Any = scope or (parent and parent.scope)

    @property
    def holder(self) -> Any:
        """What holds the value."""
        return None if self.parent is None else self.parent.value

    def trail(self) -> list[Place]:
        """The places of the attributes and variables that lead here, outermost first."""
        found, place = [], self
        while (parent := place.parent) is not None:
            if parent.kind is not Kind.CONTAINER:
                found.append(place)
            place = parent
        return found[::-1] or [place]

    @property
    def name(self) -> str:
        """The attribute or variable that holds the value, as `Class.attribute`."""
        place = self.trail()[-1]
        if place.parent is None:
            return str(place.key) or type(place.value).__name__
        owner = place.holder if place.parent.kind is Kind.CODE else type(place.holder)
        return f"{getattr(owner, '__name__', 'function')}.{str(place.key).lstrip(names.USERS)}"

    @property
    def full_name(self) -> str:
        """`name`, after those of the plain objects and functions that lead to it from a part."""
        trail = self.trail()
        parts = [i for i, at in enumerate(trail) if at.parent and at.parent.kind is Kind.PART]
        steps = (at for at in trail[max(parts, default=0) :] if not str(at.key).startswith("@"))
        shown = [at.name for at in steps if at.key not in ("env", "layers")]
        return " -> ".join(shown[-4:]) or self.name


def contents(place: Place) -> Iterable[tuple[Any, Any]]:
    """All that the value at `place` holds directly, by key, attribute or variable."""
    value, kind = place.value, place.kind
    if kind is Kind.CODE:
        return [(v.name, held) for v in variables_of(value) if (held := v.get()) is not MISSING]
    if kind in (Kind.VALUE, Kind.ARRAY, Kind.GENERATOR, Kind.HANDLE):
        return ()
    if type(value) in CONTAINERS:
        return items_of(value)
    if getattr(type(value), "_is_cache", False):  # What it refers to is not its own.
        return ()
    made = [("default_factory", factory)] if (factory := factory_of(value)) else []
    return [*items_of(value), *attributes(value).items(), *made]


def is_data(place: Place) -> bool:
    """Whether `place` holds no function or class. By default, a walk enters such places."""
    return place.kind is not Kind.CODE


def walk(
    root: object,
    enters: Callable[[Place], object] = is_data,
    holds: Callable[[Place], Iterable[tuple[Any, Any]]] = contents,
) -> Iterator[Place]:
    """`root` and all that it holds, each once, apart from plain numbers and strings.

    Args:
        enters: Says whether to go on into a place. It is asked after the place has been yielded.
        holds: Lists what a place holds.
    """
    seen, waiting = {id(root): root}, [Place(root)]
    while waiting:
        yield (place := waiting.pop())
        if enters(place):
            for key, value in holds(place):
                if type(value) not in SCALARS and id(value) not in seen:
                    seen[id(value)] = value
                    waiting.append(Place(value, key, place))
