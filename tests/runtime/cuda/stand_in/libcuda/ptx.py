"""An interpreter for the PTX that kernelfarm's kernels use, written from the PTX ISA.

It checks what a simulated build cannot: the text that LLVM's back end wrote, and its launch. A block's
threads run side by side, the lowest program counter first. Copies land only when they are waited for, and
arithmetic on floats narrower than 64 bits forgets a NaN's sign and payload, as a GPU's does.
"""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

import ml_dtypes
import numpy as np

_TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|bf16|f16x2|tf32")
_COLLECTIVE = ("bar", "barrier", "shfl", "ldmatrix", "mma")
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: (a != a) | (b != b),
    "num": lambda a, b: (a == a) & (b == b),
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "ex2": lambda a: np.where(a < -126, np.float32(0), np.exp2(a)),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "copysign": lambda a, b: np.copysign(b, a),
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


class Fault(Exception): ...


class Memory:
    def __init__(self, size, *, valid=False):
        self.bytes, self.valid, self._blocks = np.zeros(size, np.uint8), np.zeros(size, bool), {}
        if valid:
            self.bytes[:], self.valid[:] = 0xFF, True

    def allocate(self, size):
        """Blocks are aligned to 256, with a gap between them, and hold rubbish."""
        address = 4096
        for start, length in sorted(self._blocks.items()):
            if address + size + 256 > start:
                address = max(address, (start + length + 511) // 256 * 256)
        if address + size > len(self.bytes):
            return None
        self._blocks[address], self.valid[address : address + size] = size, True
        self.bytes[address : address + size] = 0xA5
        return address

    def free(self, address):
        self.valid[address : address + self._blocks.pop(address)] = False

    def places(self, addresses, size, *, may_overhang=False):
        """LLVM widens an aligned load of three words to four, which cannot reach another page."""
        if (addresses % size).any():
            raise Fault("misaligned address")
        places = addresses.astype(np.int64)[:, None] + np.arange(size)
        checked = places[:, 0] if may_overhang else places
        if ((places < 0) | (places >= len(self.bytes))).any() or not self.valid[checked].all():
            raise Fault("an illegal memory access was encountered")
        return places


@dataclass
class Entry:
    name: str
    parameters: list
    block: tuple | None
    local_bytes: int
    labels: dict
    code: list
    # The module's functions, and the addresses of its tables.
    symbols: dict


def parse(text, memory):
    entries, symbols = {}, {}
    for name, size, numbers in re.findall(r"\.global \.align \d+ \.b8 (\S+)\[(\d+)\] = \{(.*?)\}", text):
        start = symbols[name] = memory.allocate(int(size))
        memory.bytes[start : start + int(size)] = list(
            bytes(map(int, numbers.split(","))).ljust(int(size), b"\0")
        )
    pattern = r"\.(?:entry|func +\([^)]*\)) ([\w$]+)\(([^)]*)\)([^;]*?)\{\n(.*?)^\}"
    for name, parameters, tuning, body in re.findall(pattern, re.sub(r"//.*", "", text), re.S | re.M):
        block, local = (
            re.search(r"reqntid (\d+), (\d+), (\d+)", tuning),
            re.search(r"depot\d+\[(\d+)\]", body),
        )
        names = [each.split()[-1].partition("[")[0] for each in parameters.split(",")]
        block = block and tuple(map(int, block.groups()))
        entry = entries[name] = Entry(name, names, block, int(local[1]) if local else 0, {}, [], symbols)
        symbols[name] = entry
        for statement in body.split(";"):
            *labels, statement = (part.strip() for part in statement.split(":"))
            entry.labels |= dict.fromkeys((label.lstrip("{} \n\t") for label in labels), len(entry.code))
            statement = statement.lstrip("{} \n\t")
            if statement and not statement.startswith("."):
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
                operands = [
                    re.findall(r"[^{}(),\s]+", each) if each[0] in "{(" else each
                    for each in re.findall(r"\{.*?\}|\(.*?\)|[^,\s]+", rest, re.S)
                ]
                entry.code.append((guard, opcode.split("."), operands))
    return entries


def run(entry, grid, block, shared_bytes, arguments, memory, clock):
    """Returns the number of instructions issued."""
    with np.errstate(all="ignore"):
        blocks = itertools.product(*map(range, grid))
        return sum(
            _Block(entry, each, block, shared_bytes, arguments, memory, clock).run() for each in blocks
        )


def _dtype(name):
    if name in ("pred", "bf16"):
        return np.dtype(bool if name == "pred" else ml_dtypes.bfloat16)
    return np.dtype({"b": "u", "u": "u", "s": "i", "f": "f"}[name[0]] + str(int(name[1:]) // 8))


def _whole(operand, kind):
    """The type of a parameter that is moved as one value, or as a short vector."""
    return f"b{len(operand) * int(kind[1:])}" if isinstance(operand, list) else kind


def _canonical(values):
    if values.dtype in (np.float16, np.float32):
        ones = np.array(2 ** (8 * values.itemsize - 1) - 1, f"u{values.itemsize}")
        return np.where(np.isnan(values), ones.view(values.dtype), values)
    return values


class _Block:
    def __init__(self, entry, index, block, shared_bytes, arguments, memory, clock):
        self.entry, self.count, self.clock = entry, int(np.prod(block)), clock
        self.registers = defaultdict(lambda: np.zeros(self.count, np.uint64))
        threads = np.unravel_index(np.arange(self.count), block, order="F")
        for axis, own, thread in zip("xyz", index, threads, strict=True):
            self.registers[f"%ctaid.{axis}"][:], self.registers[f"%tid.{axis}"][:] = own, thread
        tables = [(name, value) for name, value in entry.symbols.items() if isinstance(value, int)]
        for name, value in (*zip(entry.parameters, arguments, strict=True), *tables):
            self.registers[name][:] = value
        self.local_bytes = -(-entry.local_bytes // 64) * 64
        self.spaces = {
            "global": memory,
            "shared": Memory(shared_bytes, valid=True),
            "local": Memory(self.local_bytes * self.count, valid=True),
        }
        self.groups = [[]]

    def run(self):
        code, counters = self.entry.code, np.zeros(self.count, int)
        waits = np.array([opcode[0] in _COLLECTIVE for _, opcode, _ in code] + [True])
        for steps in itertools.count():
            free = counters[~waits[counters]]
            if not len(free) and len(set(counters)) > 1:
                raise Fault("threads wait in different places")
            if (counter := free.min() if len(free) else counters[0]) == len(code):
                break
            guard, (name, *modifiers), operands = code[counter]
            self.active = np.flatnonzero(counters == counter)
            counters[self.active] += 1
            self.registers["%globaltimer"][:] = self.clock + 100_000 * steps
            self.registers["%clock64"][:] = 1000 * steps
            if guard:
                self.active = self.active[self.get(guard.lstrip("!"), "pred") != guard.startswith("!")]
            if name in ("bra", "ret"):
                counters[self.active] = self.entry.labels[operands[0]] if operands else len(code)
            elif len(self.active):
                types = [each for each in modifiers if _TYPE.fullmatch(each)]
                if name in _ARITHMETIC:
                    self.arithmetic(name, modifiers, types[-1], *operands)
                else:
                    getattr(self, f"do_{name}")(modifiers, types, *operands)
        return steps

    def get(self, operand, kind):
        dtype = _dtype(kind)
        if isinstance(operand, list):
            parts = [self.get(each, f"b{8 * dtype.itemsize // len(operand)}") for each in operand]
            return np.stack(parts, 1).view(dtype)[:, 0]
        if re.match(r"-?\d", operand):
            number = int(operand[2:], 16) if operand[:2] in ("0f", "0d") else int(operand.rstrip("U"), 0)
            bits = np.full(len(self.active), number % 2**64, np.uint64)
        else:
            bits = self.registers[operand][self.active]
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, operand, values):
        if isinstance(operand, list):
            parts = np.ascontiguousarray(values).view(f"u{values.itemsize // len(operand)}")
            for position, each in enumerate(operand):
                self.set(each, parts[position :: len(operand)])
        else:
            bits = values if values.dtype.kind in "iub" else values.view(f"u{values.itemsize}")
            self.registers[operand][self.active] = bits.astype(np.uint64)

    def arithmetic(self, name, modifiers, kind, result, *operands):
        wide = f"{kind[0]}{2 * int(kind[1:])}" if {"wide", "hi"} & set(modifiers) else None
        values = [self.get(each, kind) for each in operands]
        if wide:
            dtype = object if wide[1:] == "128" else _dtype(wide)
            total = values[0].astype(dtype) * values[1].astype(dtype)
            if "hi" in modifiers:
                total = (total >> int(kind[1:])).astype(values[0].dtype)
            values = [total, *(self.get(each, kind if "hi" in modifiers else wide) for each in operands[2:])]
            self.set(result, sum(values[1:], values[0]))
        elif "cc" in modifiers:
            self.add_with_carry(result, *values, 0)
        else:
            value = _ARITHMETIC[name](*values)
            if "NaN" in modifiers:
                value = np.where(_COMPARISONS["nan"](*values), np.float32("nan"), value)
            self.set(result, value if name == "copysign" else _canonical(value))

    def add_with_carry(self, result, a, b, carry):
        total = a.view(np.uint64).astype(object) + b.view(np.uint64).astype(object) + carry
        self.set(result, (total % 2**64).astype(np.uint64))
        self.set("carry", (total >> 64).astype(np.uint64))

    def do_addc(self, modifiers, types, result, a, b):
        self.add_with_carry(
            result, self.get(a, "u64"), self.get(b, "u64"), self.get("carry", "u64").astype(object)
        )

    def do_call(self, modifiers, types, results, name, parameters):
        arguments, threads = [self.get(each, "b64") for each in parameters], (len(self.active), 1, 1)
        callee = _Block(self.entry.symbols[name], (0, 0, 0), threads, 0, arguments, self.spaces["global"], 0)
        callee.run()
        for register, values in callee.registers.items():
            if register.startswith("func_retval0"):
                self.set(register.replace("func_retval0", results[0]), values)

    def do_popc(self, modifiers, types, result, source):
        self.set(result, np.array([each.bit_count() for each in self.get(source, types[0]).tolist()]))

    def do_clz(self, modifiers, types, result, source):
        lengths = [each.bit_length() for each in self.get(source, types[0]).tolist()]
        self.set(result, int(types[0][1:]) - np.array(lengths))

    def do_shf(self, modifiers, types, result, low, high, count):
        assert modifiers[:2] == ["l", "wrap"]
        self.set(result, self.get([low, high], "b64") << self.get(count, "u32") % 32 >> 32)

    def do_mov(self, modifiers, types, result, source):
        self.set(result, self.get(source, types[0]))

    def do_cvta(self, modifiers, types, result, source):
        self.set(result, self.get(source, "u64"))

    def do_cvt(self, modifiers, types, result, *sources):
        if types[0] == "f16x2":
            halves = [self.get(each, "f32").astype(np.float16) for each in reversed(sources)]
            return self.set(result, _canonical(np.stack(halves, 1)).view(np.uint32)[:, 0])
        if types[0] == "tf32":
            assert modifiers[0] == "rna"
            value = self.get(sources[0], "f32").astype(np.float64)
            step = np.ldexp(1.0, np.maximum(np.frexp(value)[1], -125) - 11)
            rounded = np.copysign(np.floor(np.abs(value) / step + 0.5) * step, value)
            return self.set(result, _canonical(rounded.astype(np.float32)))
        value = _ROUNDINGS.get(modifiers[0], np.asarray)(self.get(sources[0], types[1]))
        return self.set(result, _canonical(value.astype(_dtype(types[0]))))

    def do_shl(self, modifiers, types, result, a, b):
        value = self.get(a, types[0])
        self.set(result, value << self.get(b, "u32").clip(0, 64).astype(value.dtype))

    def do_shr(self, modifiers, types, result, a, b):
        value = self.get(a, types[0])
        self.set(result, value >> self.get(b, "u32").clip(0, 64).astype(value.dtype))

    def do_bfe(self, modifiers, types, result, a, start, length):
        value = self.get(a, types[0])
        spare = 8 * value.itemsize - int(length)
        self.set(result, value << max(spare - int(start), 0) >> max(spare, int(start)))

    def do_prmt(self, modifiers, types, result, a, b, selector):
        source = np.stack([self.get(a, "b32"), self.get(b, "b32")], 1).view(np.uint8)
        picks = self.get(selector, "b32")[:, None] >> np.arange(0, 16, 4)
        picked = np.take_along_axis(source, picks & 7, 1)
        self.set(
            result, np.where(picks & 8, (picked >> 7) * 255, picked).astype(np.uint8).view(np.uint32)[:, 0]
        )

    def do_setp(self, modifiers, types, result, a, b):
        a, b = self.get(a, types[0]), self.get(b, types[0])
        test = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(modifiers[0], modifiers[0])
        unordered = test not in _COMPARISONS and _COMPARISONS["nan"](a, b)
        self.set(result, _COMPARISONS[test if test in _COMPARISONS else test[:2]](a, b) | unordered)

    def do_selp(self, modifiers, types, result, a, b, test):
        self.set(result, np.where(self.get(test, "pred"), self.get(a, types[0]), self.get(b, types[0])))

    def places(self, space, operand, size, **options):
        base, _, offset = operand.strip("[]").partition("+")
        addresses = (
            self.get(base, "s64") + int(offset or 0) + (space == "local") * self.local_bytes * self.active
        )
        return self.spaces[space].bytes, self.spaces[space].places(addresses, size, **options)

    def do_ld(self, modifiers, types, results, address):
        if modifiers[0] == "param":
            return self.set(results, self.get(address.strip("[]"), _whole(results, types[0])))
        results, dtype = results if isinstance(results, list) else [results], _dtype(types[0])
        data, places = self.places(modifiers[0], address, dtype.itemsize * len(results), may_overhang=True)
        for result, values in zip(results, data[places].view(dtype).T, strict=True):
            self.set(result, values)
        return None

    def do_st(self, modifiers, types, address, sources):
        if modifiers[0] == "param":
            return self.set(address.strip("[]"), self.get(sources, _whole(sources, types[0])))
        values = np.stack([self.get(each, types[0]) for each in np.atleast_1d(sources).tolist()], 1).view(
            np.uint8
        )
        data, places = self.places(modifiers[0], address, values.shape[1])
        data[places] = values
        return None

    def do_bar(self, modifiers, types, number): ...

    do_barrier = do_bar

    def do_cp(self, modifiers, types, *operands):
        if modifiers[1] == "commit_group":
            self.groups.append([])
        elif modifiers[1] == "wait_group":
            while len(self.groups) - 1 > int(operands[0]):
                for places, values in self.groups.pop(0):
                    self.spaces["shared"].bytes[places] = values
        else:
            destination, source, size, *read = operands
            shared, destinations = self.places("shared", destination, int(size))
            shared[destinations] = 0xFF
            sizes, values = self.get((*read, size)[0], "u32"), np.zeros(destinations.shape, np.uint8)
            if read and read[0].startswith("%p"):  # A predicate says whether to ignore the source.
                sizes = np.where(sizes, 0, int(size))
            assert np.isin(sizes, (0, int(size))).all()
            # A thread that reads no bytes may give any address.
            self.active = self.active[sizes > 0]
            data, places = self.places("global", source, int(size))
            values[sizes > 0] = data[places]
            self.groups[-1].append((destinations, values))

    def do_shfl(self, modifiers, types, result, source, distance, limit, members):
        assert modifiers[1] == "bfly" and limit == "31"
        others = self.active ^ int(distance)
        if not (
            self.get(members, "u32") >> others % 32 & self.get(members, "u32") >> self.active % 32 & 1
        ).all():
            raise Fault("a shuffle leaves its members")
        self.set(result, self.get(source, "b32")[others])

    def do_ldmatrix(self, modifiers, types, results, address):
        data, places = self.places("shared", address, 16)
        matrices = data[places].view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if "trans" in modifiers else matrices
        for number, result in enumerate(results):
            self.set(result, matrices[:, number].ravel().view(np.uint32))

    def do_dp4a(self, modifiers, types, result, a, b, c):
        left, right = (
            self.get(word, "b32").view(_dtype(f"{kind[0]}8")).reshape(-1, 4).astype(np.int32)
            for word, kind in zip((a, b), types, strict=True)
        )
        self.set(result, self.get(c, "s32") + (left * right).sum(1, dtype=np.int32))

    def do_mma(self, modifiers, types, d, a, b, c):
        """Across a warp, a register of A or B is a row-major matrix of 8 rows, and B's is transposed."""

        def matrix(register, kind):
            bits = self.get(register, "b32")
            elements = (bits & 0xFFFFE000).view(np.float32) if kind == "tf32" else bits.view(_dtype(kind))
            return elements.reshape(len(bits) // 32, 8, -1).astype(_dtype(types[0]))

        sums, halves = [self.get(each, types[3]) for each in c], len(c) // 2
        for half in range(halves):
            product = sum(
                matrix(a[halves * step + half], types[1]) @ matrix(b[step], types[2]).swapaxes(1, 2)
                for step in range(len(b))
            )
            for column in (0, 1):
                self.set(d[2 * half + column], sums[2 * half + column] + product.ravel()[column::2])
