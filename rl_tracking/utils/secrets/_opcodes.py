"""The texts and numbers in a pickle, each with its bytes and its keys. Nothing in it is run."""

import pickle
import pickletools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.utils.secrets._keys import is_much_like_a_key, name_before, rank_of
from rl_tracking.utils.secrets._texts import PLACEHOLDER_START

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LINE, _TWO_LINES = re.compile(rb".*\n"), re.compile(rb".*\n.*\n")
_TEXTS = ("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_BYTES = ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8")
_NUMBERS = ("BININT", "BININT1", "BININT2", "LONG1")
_COLLECTIONS = ("EMPTY_LIST", "EMPTY_SET", "FROZENSET", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
_ARRAY_AS_TEXT = re.compile(rb"[\x00-\x06]")  # Protocol 2 has no bytes.
_MANY_OPCODES = 100_000
_SHORT_TEXTS = (
    re.compile(rb"(?s)\x8c.([\w-]{3,60})\x94"),
    re.compile(rb"(?s)X.\0\0\0([\w-]{3,60})[qr]"),
)


@dataclass(slots=True, eq=False)
class Value:
    """A text, a whole number or bytes, and where the opcode stands that gives it."""

    content: Any
    start: int
    end: int
    repeats: "Value | None" = None  # The opcode refers to this earlier value.
    paths: list[tuple[str, ...]] = field(default_factory=list)
    names_code: bool = False  # Whether it is part of an import path


@dataclass(slots=True, eq=False)
class _Built:
    """A collection, or an object. Items of a dict or an object have a key."""

    items: list[tuple[str | None, Any]] = field(default_factory=list)
    maker: str = ""  # The name of a class or a function, if it is one
    secret_names: tuple[str, ...] = ()  # Of variables and keywords, if it is a function


def read_pickle(
    data: memoryview, is_of_interest: Callable[[str], bool]
) -> tuple[list[Value], list[tuple[int, int]], int] | None:
    """The values, the spans of the frames, and the end. None if it is long and of no interest."""
    values: list[Value] = []
    frames, marks, memo = [], [], dict[int, Any]()
    stack: list[Any] = []
    for count, (opcode, argument, start, end) in enumerate(_operations(data)):
        if count == _MANY_OPCODES and not _names_any(data, is_of_interest):
            return None
        name = opcode.name
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[_number(argument) if argument else len(memo)] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            item = memo[_number(argument)]
            if isinstance(item, Value) and isinstance(item.content, str):
                item = Value(item.content, start, end, repeats=item)
                values.append(item)
            stack.append(item)
        elif name in _TEXTS or name in _BYTES:
            if name in _TEXTS and len(argument) > 2**16 and _ARRAY_AS_TEXT.search(argument[:999]):
                stack.append(None)
                continue
            content = str(argument, "utf-8", "surrogatepass") if name in _TEXTS else argument
            values.append(Value(content, start, end))
            stack.append(values[-1])
        elif name in _NUMBERS:
            is_signed = name in ("BININT", "LONG1")
            stack.append(Value(int.from_bytes(argument, "little", signed=is_signed), start, end))
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "FRAME":
            frames.append((start, end))
        elif name == "STOP":
            kept = sorted((v for v in values if not v.names_code), key=lambda value: value.start)
            return kept, frames, end
        else:
            before = opcode.stack_before
            if pickletools.markobject in before:
                first = marks.pop() - before.index(pickletools.markobject)
            else:
                first = len(stack) - len(before)
            taken = stack[first:]
            del stack[first:]
            if opcode.stack_after:
                stack.append(_result(name, taken, values, is_of_interest))
    raise ValueError("the pickle has no end")


def _names_any(data: memoryview, is_of_interest: Callable[[str], bool]) -> bool:
    """A quick look at the short texts. A replay buffer has millions of opcodes, and few texts."""
    names = {name.decode() for pattern in _SHORT_TEXTS for name in pattern.findall(data)}
    if any(map(is_of_interest, names - {"env_config"})):
        return True
    return bool(re.search(PLACEHOLDER_START.encode(), data))


def _operations(data: memoryview) -> Iterator[tuple[Any, memoryview, int, int]]:
    """As `pickletools.genops`, which would copy every array."""
    end = 0
    while end < len(data):
        start, opcode = end, _OPCODES[data[end]]
        begin, size = start + 1, opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            lines = (_TWO_LINES if opcode.name == "GLOBAL" else _LINE).match(data, begin)
            size = lines.end() - begin if lines else len(data)
        elif size < 0:
            begin += _LENGTH_BYTES[size]
            size = _number(data[start + 1 : begin])
        end = begin + size
        yield opcode, data[begin:end], start, end


def _number(data: memoryview) -> int:
    return int.from_bytes(data, "little")


def _result(
    operation: str, taken: list[Any], values: list[Value], is_of_interest: Callable[[str], bool]
) -> Any:
    """What an operation leaves on the stack. None stands for what holds nothing that we read."""
    if operation in ("SETITEM", "SETITEMS"):
        target = taken[0] or _Built()
        for key, item in zip(taken[1::2], taken[2::2], strict=True):
            name = str(key.content) if isinstance(key, Value) else ""
            if name == "value" and target.items:  # As in {"name": "API_KEY", "value": ...}
                _note_name_before(target.items[-1][1], item, is_pair=True)
            target.items.append((name, item))
            _note_paths(name, item, values, is_of_interest(name))
        return target
    if operation in _COLLECTIONS or operation in ("APPEND", "APPENDS", "ADDITEMS"):
        target = _Built() if operation in _COLLECTIONS else taken.pop(0) or _Built()
        for before, item in zip([None, *taken], taken, strict=False):
            _note_name_before(before, item, is_pair=len(taken) == 2)
            if item is not None and not _is_a_number(item):
                target.items.append((None, item))
        return target
    if operation in ("EMPTY_DICT", "NEWOBJ", "NEWOBJ_EX"):
        return _Built([(None, arguments) for arguments in taken[1:]])
    if operation == "BUILD":
        if isinstance(taken[0], _Built) and isinstance(taken[1], _Built):
            taken[0].items += taken[1].items
        return taken[0]
    if operation == "STACK_GLOBAL":
        for value in taken:
            value.names_code = True
        return _Built(maker=taken[1].content)
    if operation == "REDUCE":
        return _called(*taken)
    return None


def _note_name_before(before: Any, item: Any, *, is_pair: bool) -> None:
    if not (isinstance(before, Value) and isinstance(item, Value)):
        return
    name = name_before(before.content, item.content, is_pair=is_pair)
    if name:
        item.paths.append((name,))


def _is_a_number(item: Any) -> bool:
    return isinstance(item, Value) and isinstance(item.content, int)


def _note_paths(key: str, item: Any, values: list[Value], is_of_interest: bool) -> None:
    if key == "__annotations__":  # `api_key: str` holds no key.
        for _, value in _values_in(item):
            value.paths.clear()
    elif key == "__dataclass_fields__":  # Nor does its type, which a field repeats.
        for path, value in _values_in(item):
            if path[1:] == ("type",):
                value.paths.clear()
    elif is_of_interest:
        for path, value in _values_in(item):
            if _is_a_number(value) and not value.paths:
                values.append(value)
            value.paths.append((key, *path))
    elif isinstance(item, Value) and not _is_a_number(item):
        item.paths.append((key,))


def _values_in(item: Any) -> Iterator[tuple[tuple[str, ...], Value]]:
    waiting: list[tuple[tuple[str, ...], Any]] = [((), item)]
    seen = set()
    while waiting:
        path, item = waiting.pop()
        if isinstance(item, Value):
            yield path, item
        elif isinstance(item, _Built) and item not in seen:
            seen.add(item)
            waiting += [(path if key is None else (*path, key), each) for key, each in item.items]


def _called(function: Any, arguments: Any) -> _Built | None:
    """The result of a call. In a function that is pickled whole, names and values stand apart.

    So there, whatever looks much like a key is taken to belong to a secret's name.
    """
    if not (isinstance(function, _Built) and isinstance(arguments, _Built) and arguments.items):
        return None
    first = arguments.items[0][1]
    if function.maker == "_builtin_type" and isinstance(first, Value):
        return _Built(maker=first.content)
    if function.maker == "_make_cell":
        return arguments
    if function.maker not in ("CodeType", "_make_function", "_function_setstate"):
        return None
    texts = [value for _, value in _values_in(arguments) if isinstance(value.content, str)]
    names = getattr(first, "secret_names", ())
    if function.maker == "CodeType":
        words = (value.content for value in texts if value.content.isidentifier())
        names = tuple(word for word in words if rank_of(word) in ("sure", "likely"))
    for value in texts if names else ():
        if is_much_like_a_key(value.content):
            value.paths.append(names[:1])
    return _Built(secret_names=names)


def literal(content: Any, replaced_opcode: int) -> bytes:
    """The opcode that gives a value."""
    if isinstance(content, int):
        return pickle.dumps(content, 2)[2:-1]
    if isinstance(content, str):
        data = content.encode(errors="surrogatepass")
        return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
    opcode = pickle.BYTEARRAY8 if replaced_opcode == pickle.BYTEARRAY8[0] else pickle.BINBYTES8
    return opcode + len(content).to_bytes(8, "little") + bytes(content)
