"""The prompt cache: a tree of blocks, each of which may be in memory, on disk, in both places or in neither.

A block holds the keys and values of up to 256 tokens. Its name is a hash of its parent's name and its own tokens, so it
stands for the whole prompt up to its end, and it never changes. A root stands for the model and the caller's key.

A recurrent layer or a sliding window can't be cut back to an earlier token. A model with such layers goes on only from
a checkpoint: a copy of those layers alone, which hangs on the block that ends where it was taken.

A block with no data anywhere keeps its place in the tree. A running job may yet fill it, and it shows that a prompt
has come before.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.text.engine.cache.store import Payload, Store

BLOCK_TOKENS = 256
# Fewer tokens than this are computed again sooner than a block is read from disk for them.
WORTH_READING_TOKENS = 16
# Each checkpoint costs a step and a copy, so a prompt that brings many new messages gets them for its last ones.
MOST_MESSAGE_CHECKPOINTS = 32
# This many prompts that nobody has gone on from may be written to disk. One that proves of use earns its place back.
MOST_UNPROVEN_PROMPTS = 32
WRITE_BYTES = 64 * 2**20  # written in one go, between two looks at the clock
MOST_BLOCKS = 20_000  # past this, the tree forgets blocks that aren't in memory

_CODE_BYTES = 8

Span = tuple[int, int]
# Copies a job's keys and values for each span, and if asked, the layers that can't be cut.
Copier = Callable[[Sequence[Span], bool], tuple[list[Payload], Payload | None]]


@dataclass(eq=False)
class Origin:
    """What is known of the request that made a block."""

    is_worth_saving: bool = False
    is_outgrown: bool = False  # its conversation has gone on, and needs its last checkpoints no more


@dataclass(eq=False)
class Trail:
    """A job's way through the tree."""

    key: str
    # The prompt's tokens. One that stands for a piece of an image or a sound is a negative hash of that medium.
    codes: NDArray[np.int64]
    marks: Sequence[int] = ()  # `Prompt.checkpoints`
    origin: Origin = field(default_factory=Origin)
    fork: int = 0  # where it parts from the prompts before it
    lasting: frozenset[int] = frozenset()  # the checkpoints that stay when its conversation goes on
    # The same tokens may lie on several branches, cut at other places. A job keeps to the one that leads through this.
    reached: "Block | None" = None

    @cached_property
    def media_end(self) -> int:
        return int(np.flatnonzero(self.codes < 0).max(initial=-1)) + 1

    def to(self, length: int, tokens: Sequence[int]) -> bytes:
        """The first `length` codes, of which those past the prompt come from `tokens`."""
        return self.codes[:length].tobytes() + np.array(tokens[len(self.codes) : length], np.int64).tobytes()

    def outside_media(self, position: int) -> int:
        """The latest position up to this one that isn't inside an image, whose tokens may attend to each other."""
        codes = self.codes
        if 0 < position < len(codes) and codes[position] < 0:
            return int(np.flatnonzero(codes[:position] != codes[position]).max(initial=-1)) + 1
        return position

    def shared_tokens(self, other: "Trail") -> int:
        return _shared(self.codes, other.codes) if self.key == other.key else 0


@dataclass(eq=False)
class Block:
    """A checkpoint is a block with no tokens."""

    name: str
    parent: "Block | None" = None
    codes: bytes = b""
    end: int = 0
    origin: Origin = field(default_factory=Origin)
    children: dict[str, "Block"] = field(default_factory=dict)
    data: Payload | None = None  # in memory
    is_reused: bool = False
    was_written: bool = False
    is_lasting: bool = True  # False for a checkpoint at the end of a prompt or an answer
    is_spare: bool = False  # a checkpoint that only an edit far back would need
    worth: int = 0
    used_at_ns: int = 0

    @property
    def start(self) -> int:
        return self.end - len(self.codes) // _CODE_BYTES

    @property
    def is_checkpoint(self) -> bool:
        return not self.codes

    @property
    def is_outgrown(self) -> bool:
        return self.origin.is_outgrown and not self.is_lasting

    @property
    def checkpoint(self) -> "Block | None":
        return self.children.get(_name(self.name, b""))

    @property
    def stamp_ns(self) -> int:
        """A file is older than its parent's, so that a full store loses the ends of prompts first."""
        return self.used_at_ns - 2 * self.end - self.is_checkpoint

    def path(self) -> list["Block"]:
        """From the root's child to this one."""
        found, block = [], self
        while block.parent is not None:
            found.append(block)
            block = block.parent
        return found[::-1]


@dataclass(frozen=True)
class Match:
    """What the cache has of a prompt."""

    tokens: int = 0
    path: Sequence[Block] = ()  # the last may go on past `tokens`
    checkpoint: Block | None = None
    known_tokens: int = 0  # how much of it has come before, whether or not that was kept

    @property
    def blocks(self) -> list[Block]:
        return [*self.path, *filter(None, [self.checkpoint])]

    @cached_property
    def memory_bytes(self) -> int:
        return sum(block.data.size_bytes for block in self.blocks if block.data is not None)


@dataclass(frozen=True)
class Rules:
    """What the model and its options decide."""

    identity: str = ""
    checkpoint_tokens: float | None = None  # the interval inside a long message. None if it needs no checkpoints
    # State is quantized once it is longer than this. It then has a root of its own, as it can't be made exact again.
    quantized_from: float = math.inf
    most_bytes: float = math.inf
    most_prompts: float = math.inf


@dataclass(frozen=True)
class Saved:
    entries: int = 0  # prompts
    tokens: int = 0
    bytes: int = 0


class PromptCache:
    """Only the inference thread calls it, though any may read `size_bytes`."""

    def __init__(self, rules: Rules, store: Store | None) -> None:
        self._rules, self._store = rules, store
        self.size_bytes = 0
        self._roots: dict[str, Block] = {}
        self._blocks: set[Block] = set()
        self._in_memory: set[Block] = set()
        self._unwritten: set[Block] = set()  # reused, and not on disk yet
        self._found: dict[tuple[Trail, int], Match] = {}  # until anything changes
        self._unproven_prompts = 0
        # The worth of the latest block to leave memory. One that is used is worth this plus its prompt's length, so
        # it takes many short prompts to push out a long one, and among equals the least recently used goes first.
        self._floor_worth = 0

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def find(self, trail: Trail | None, tokens: Sequence[int], most_tokens: int) -> Match:
        """The longest start of these tokens from which the model can go on."""
        if trail is None:
            return Match()
        if self._store is not None and self._store.refresh():
            self._found.clear()
        if (trail, most_tokens) not in self._found:
            start = self._rules.quantized_from
            matches = [self._match(trail, trail.to(int(min(most_tokens, start)), tokens), False)]
            if (
                most_tokens > start
                and (quantized := self._match(trail, trail.to(most_tokens, tokens), True)).tokens > start
            ):
                matches.append(quantized)
            self._found[trail, most_tokens] = matches[-1]
        return self._found[trail, most_tokens]

    def begin(self, trail: Trail, match: Match) -> list[int]:
        """Note that a job goes on from `match`. Returns the positions at which it is to take checkpoints."""
        trail.fork, length = match.known_tokens, len(trail.codes)
        trail.reached = next((block for block in reversed(match.path) if block.end <= match.tokens), None)
        codes = trail.codes[: max(match.tokens, match.known_tokens)].tobytes()
        known = self._walk(self._root(trail, match.tokens > self._rules.quantized_from), codes)[1:]
        known += [block for block in match.path[-1:] if 2 * (block.end - match.tokens) < block.end - block.start]
        if first_reused := [block for block in known if not block.is_reused]:
            trail.origin.is_worth_saving = True
            if any(block.data is None for block in first_reused):
                self._unproven_prompts = max(0, self._unproven_prompts - 1)
        message_ends = set(trail.marks[:-1])
        for block in _with_checkpoints(known):
            block.is_lasting |= block.end in message_ends
            block.is_reused = block.origin.is_worth_saving = True
        self._touch([*known, *match.path[-1:]], length)
        if (last := match.checkpoint) and not last.is_lasting and last.end < length - WORTH_READING_TOKENS:
            # Those of the turn before are kept until now, in case a client sends that turn again.
            self._drop([block for block in self._in_memory if block.is_outgrown and block is not last])
            last.origin.is_outgrown = True
        return self._checkpoints(trail, match)

    def read(
        self, match: Match, allocate: Callable[[NDArray[Any]], NDArray[Any]], takes: bool
    ) -> tuple[Any, Payload | None] | None:
        """Copy the blocks into arrays that `allocate` makes, one like each array of a block but long enough for all.

        With `takes` they leave memory as they are copied, until the job keeps them again. Returns the blocks' outline
        and the checkpoint, or None if a file was damaged or gone.
        """
        if takes:
            self._write([block for block in match.blocks if block in self._unwritten])
        on_disk = [block for block in match.blocks if block.data is None]
        first = match.path[0].data or self._load(match.path[0])
        checkpoint = (match.checkpoint.data or self._load(match.checkpoint)) if match.checkpoint else None
        if first is None or (match.checkpoint and checkpoint is None):
            return None
        pieces = [(block, list(block.data.arrays)) for block in match.path if block.data is not None]
        outline, samples = first.outline, [array[:, :, :0].copy() for array in first.arrays]
        del first
        if takes:
            self._drop(match.blocks)

        def fill(target: NDArray[Any], block: Block, array: NDArray[Any]) -> None:
            end = min(block.end, match.tokens)
            target[:, :, block.start : end] = array[:, :, : end - block.start]

        targets = []
        for sample in samples:  # one array at a time, so that with `takes` there are never two whole copies
            targets.append(allocate(sample))
            for block, arrays in pieces:
                fill(targets[-1], block, arrays.pop(0))
        for block in on_disk:
            if not block.is_checkpoint:
                if (data := self._load(block)) is None:
                    return None
                for target, array in zip(targets, data.arrays, strict=True):
                    fill(target, block, array)
        if on_disk and self._store is not None:
            self._store.report("hit")
        return outline, checkpoint

    def note_miss(self) -> None:
        if self._store is not None:
            self._store.report("miss")

    def missing_tokens(self, trail: Trail, tokens: Sequence[int], length: int) -> int:
        """For how many tokens `keep` would copy blocks. Those that were kept before may have left memory since."""
        last = self._follow(trail, trail.to(length, tokens), length)[1]
        in_memory = (block for block in last.path() if block.data is not None or block.end > length)
        return length - sum(min(block.end, length) - block.start for block in in_memory)

    def keep(
        self, trail: Trail, tokens: Sequence[int], length: int, copy: Copier, *, blocks: bool, checkpoint: bool
    ) -> None:
        """Take in what a job has of its first `length` tokens: their blocks, a checkpoint after them, or both."""
        if length == 0:
            return
        path, last = self._extend(trail, trail.to(length, tokens), length)
        trail.reached = last if last.end <= length else last.parent
        empty = [block for block in last.path() if block.data is None and block.end <= length] if blocks else []
        mark = None
        if checkpoint and self._rules.checkpoint_tokens is not None:
            if (mark := last.checkpoint) is None:
                mark = self._add(last, b"", trail.origin)
                mark.is_lasting = False
            mark.is_lasting |= length in trail.lasting
            mark.origin = trail.origin
        wants_mark = mark is not None and mark.data is None
        spans, fixed = copy([(block.start, block.end) for block in empty], wants_mark)
        for block, data in (*zip(empty, spans, strict=True), (mark, fixed)):
            if block is not None and data is not None:
                block.data = data
                self._in_memory.add(block)
                self.size_bytes += data.size_bytes
        self._touch(path, max(length, len(trail.codes)))

    def hold_limits(self) -> None:
        """Bring memory within the model's own options."""
        self.shed(self.size_bytes - self._rules.most_bytes)
        if len(self._in_memory) > self._rules.most_prompts:
            ends = sorted(filter(self._ends_prompt, self._in_memory), key=lambda block: -block.used_at_ns)
            kept = set(
                _with_checkpoints({each for end in ends[: int(self._rules.most_prompts)] for each in end.path()})
            )
            if len(ends) > self._rules.most_prompts:
                self._spill(list(self._in_memory - kept))
        if len(self._blocks) > MOST_BLOCKS:
            self._prune()

    def shed(self, size_bytes: float, spared: Match | None = None, deadline: float = math.inf) -> int:
        """Free up to this much memory, and return what was freed. What can't be written in time is lost."""
        if size_bytes <= 0:
            return 0

        def order(block: Block) -> tuple[object, ...]:
            return not block.is_outgrown, block.worth, block.used_at_ns, not block.is_spare, block.stamp_ns

        leaving, freed_bytes = [], 0
        for block in sorted(self._in_memory.difference(spared.blocks if spared else ()), key=order):
            if freed_bytes >= size_bytes:
                break
            leaving.append(block)
            freed_bytes += block.data.size_bytes if block.data else 0
            self._floor_worth = max(self._floor_worth, 0 if block.is_outgrown or block.is_spare else block.worth)
        self._spill(leaving, deadline)
        return freed_bytes

    def write_ahead(self) -> None:
        """Write a little of what has been reused, so that an eviction has little left to save."""
        blocks = next(_in_batches(self._unwritten), [])
        self._unwritten.difference_update(blocks)
        self._write(blocks)

    def save(self, deadline: float) -> Saved:
        """Write what isn't on disk yet, the most recently used first."""
        self._unproven_prompts = 0
        written = self._write(self._worth_saving(self._in_memory), deadline)
        return Saved(
            sum(map(self._ends_prompt, written)),
            sum(block.end - block.start for block in written),
            sum(self._store.size_of(block.name) for block in written) if self._store else 0,
        )

    def forget(self) -> None:
        self._drop(list(self._in_memory))
        for block in self._blocks:
            block.children.clear()
        self._roots, self._blocks = {}, set()
        if self._store is not None:
            self._store.clear()

    def _root(self, trail: Trail, is_quantized: bool) -> Block:
        name = _name(self._rules.identity, repr((trail.key, is_quantized)).encode())
        return self._roots.setdefault(name, Block(name))

    def _add(self, parent: Block, codes: bytes, origin: Origin) -> Block:
        name = _name(parent.name, codes)
        block = parent.children[name] = Block(name, parent, codes, parent.end + len(codes) // _CODE_BYTES, origin)
        self._blocks.add(block)
        return block

    def _walk(self, root: Block, codes: bytes) -> list[Block]:
        """The root and every block that lies wholly on these codes, parents first. It learns of files on its way."""
        found = [root]
        for block in found:
            if self._store is not None:
                for name in self._store.children(block.name) - block.children.keys():
                    if (saved := self._store.read_codes(name)) is not None and _name(block.name, saved) == name:
                        self._add(block, saved, Origin())
            offset = block.end * _CODE_BYTES
            found += [
                child for child in block.children.values() if child.codes and codes.startswith(child.codes, offset)
            ]
        return found

    def _has(self, block: Block | None) -> bool:
        return block is not None and (block.data is not None or self._is_on_disk(block))

    def _is_on_disk(self, block: Block) -> bool:
        return self._store is not None and block.name in self._store

    def _match(self, trail: Trail, codes: bytes, is_quantized: bool) -> Match:
        walked = self._walk(self._root(trail, is_quantized), codes)
        whole = {walked[0]}  # those whose own data and all their ancestors' are somewhere
        whole.update(block for block in walked if block.parent in whole and self._has(block))
        known_tokens = max(_reach(block, codes, block.children.values())[0] for block in walked)
        if self._rules.checkpoint_tokens is not None:
            usable = (
                each for each in whole if self._has(each.checkpoint) and trail.outside_media(each.end) == each.end
            )
            last = max(usable, key=lambda block: block.end, default=None)
            return (
                Match(last.end, last.path(), last.checkpoint, known_tokens)
                if last
                else Match(known_tokens=known_tokens)
            )

        def reach(block: Block) -> tuple[int, Block]:
            tokens, child = _reach(block, codes, filter(self._has, block.children.values()))
            is_worth_it = child.data is not None or tokens - block.end >= WORTH_READING_TOKENS
            return (tokens, child) if is_worth_it else (block.end, block)

        tokens, last = max(map(reach, whole), key=lambda pair: (pair[0], -pair[1].end))
        tokens = trail.outside_media(tokens)
        return Match(tokens, [block for block in last.path() if block.start < tokens], None, known_tokens)

    def _checkpoints(self, trail: Trail, match: Match) -> list[int]:
        if (interval := self._rules.checkpoint_tokens) is None:
            return []
        length, marks = len(trail.codes), trail.marks
        lasting = {*marks[:-1][:1], *marks[:-1][-MOST_MESSAGE_CHECKPOINTS:]}
        if interval < length:
            lasting.update(range(int(interval), length, int(interval)))
        if match.known_tokens - match.tokens >= BLOCK_TOKENS:  # a start that prompts share, with no message's end
            lasting.add(match.known_tokens)
        trail.lasting = frozenset(map(trail.outside_media, lasting))
        wanted = {*trail.lasting, trail.outside_media(length - 1)}
        # A template may rewrite the opening of an answer. The end of a user's message just before it serves as well.
        if marks and marks[-1] - max(marks[:-1], default=-BLOCK_TOKENS) > WORTH_READING_TOKENS:
            wanted.add(marks[-1])
        return sorted(position for position in wanted if match.tokens < position < length)

    def _follow(self, trail: Trail, codes: bytes, length: int) -> tuple[list[Block], Block]:
        """All the blocks on these codes, and the last on the trail's own branch."""
        walked = self._walk(self._root(trail, length > self._rules.quantized_from), codes)
        own = self._walk(trail.reached, codes) if trail.reached in walked and trail.reached else walked
        if self._rules.checkpoint_tokens is None:
            for block in own:
                tokens, child = _reach(block, codes, filter(self._has, block.children.values()))
                if tokens == length > block.end and child.end > length:
                    return [*walked[1:], child], child  # a longer prompt's block holds the rest
        return walked[1:], max(own, key=lambda block: (block.end, self._has(block.checkpoint)))

    def _extend(self, trail: Trail, codes: bytes, length: int) -> tuple[list[Block], Block]:
        """The same, with empty blocks added up to the end of the codes."""
        walked, last = self._follow(trail, codes, length)
        if last.end >= length:
            return walked, last
        # A block also ends where prompts are likely to part, so that what they share is held once.
        likely = (
            *trail.marks[:1],
            *trail.marks[-1:],
            trail.fork if trail.fork - last.end >= WORTH_READING_TOKENS else 0,
        )
        for start, end in pairwise(sorted({last.end, length, *(each for each in likely if last.end < each < length)})):
            for first in range(start, end, BLOCK_TOKENS):
                last = self._add(
                    last, codes[first * _CODE_BYTES : min(first + BLOCK_TOKENS, end) * _CODE_BYTES], trail.origin
                )
                walked.append(last)
        return walked, last

    def _touch(self, path: list[Block], length: int) -> None:
        """`path` has every ancestor of its blocks, so none is ever worth more than its parent."""
        now_ns, blocks = time.time_ns(), list(_with_checkpoints(path))
        lasting = sorted((each for each in blocks if each.is_checkpoint and each.is_lasting), key=lambda each: each.end)
        for index, block in enumerate(lasting):
            block.is_spare = 0 < index < len(lasting) - 3
        for block in blocks:
            block.worth = max(block.worth, self._floor_worth + length)
            block.used_at_ns = now_ns
            if self._store is None or block.is_outgrown:
                continue
            if self._is_on_disk(block):
                self._store.touch(block.name, block.stamp_ns)
            elif block.data is not None and block.is_reused and block.is_lasting and not block.was_written:
                self._unwritten.add(block)
        self._found.clear()

    def _ends_prompt(self, block: Block) -> bool:
        later = (child for child in block.children.values() if child.codes and child.data is not None)
        return not block.is_checkpoint and not any(later)

    def _worth_saving(self, blocks: Iterable[Block]) -> list[Block]:
        """A flood of prompts that are never used again would only wear out the disk."""
        unsaved = [block for block in blocks if not (block.is_outgrown or self._is_on_disk(block))]
        for block in sorted(unsaved, key=lambda each: -each.used_at_ns):
            if not block.origin.is_worth_saving and self._unproven_prompts < MOST_UNPROVEN_PROMPTS:
                block.origin.is_worth_saving = True
                self._unproven_prompts += 1
        return [block for block in unsaved if block.origin.is_worth_saving]

    def _spill(self, blocks: list[Block], deadline: float = math.inf) -> None:
        if self._store is not None:
            self._write(self._worth_saving(blocks), deadline)
        self._drop(blocks)

    def _write(self, blocks: Iterable[Block], deadline: float = math.inf) -> list[Block]:
        written: list[Block] = []
        if self._store is None:
            return written
        self._store.refresh()
        for batch in _in_batches(block for block in blocks if not self._is_on_disk(block)):
            files = [
                (block.parent.name, block.name, block.codes, block.data, block.stamp_ns)
                for block in batch
                if block.parent and block.data
            ]
            count = self._store.write(files, deadline)
            written += batch[:count]
            if count < len(batch):
                break
        for block in written:
            block.was_written = True
            self._unwritten.discard(block)
            if self._ends_prompt(block):
                self._store.report("save")
        return written

    def _load(self, block: Block) -> Payload | None:
        self._found.clear()
        return self._store.read(block.name) if self._store is not None else None

    def _drop(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.data is not None:
                self.size_bytes -= block.data.size_bytes
                block.data = None
                self._in_memory.remove(block)
                self._unwritten.discard(block)
        self._found.clear()

    def _prune(self) -> None:
        """The oldest go, and children before their parents. One that is on disk is learned of again when needed."""
        for block in sorted(self._blocks, key=lambda each: each.stamp_ns)[: len(self._blocks) - MOST_BLOCKS // 2]:
            if block.data is None and not block.children and block.parent is not None:
                del block.parent.children[block.name]
                self._blocks.remove(block)
        self._found.clear()


def _name(parent: str, codes: bytes) -> str:
    return hashlib.sha256(parent.encode() + codes).hexdigest()[:32]


def _shared(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _reach(block: Block, codes: bytes, children: Iterable[Block]) -> tuple[int, Block]:
    """How far `codes` are matched by `block` and the best of these children, and the block in which that ends."""
    rest = codes[block.end * _CODE_BYTES : (block.end + BLOCK_TOKENS) * _CODE_BYTES]
    # In sorted order the best is next to `rest`, so among thousands only two need to be compared token by token.
    by_codes = {child.codes: child for child in children if child.codes}
    below, above = [each for each in by_codes if each <= rest], [each for each in by_codes if each > rest]
    best = (block.end, block)
    for each in (max(below, default=b""), min(above, default=b"")):
        if (tokens := block.end + _shared(np.frombuffer(each, np.int64), np.frombuffer(rest, np.int64))) > best[0]:
            best = (tokens, by_codes[each])
    return best


def _with_checkpoints(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        yield block
        yield from (child for child in block.children.values() if child.is_checkpoint)


def _in_batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """The most recently used prompt first, and each from its start, since a block is of no use without its parent."""
    batch: list[Block] = []
    size_bytes = 0
    for block in sorted(blocks, key=lambda each: (-each.used_at_ns, each.is_spare, -each.stamp_ns)):
        batch.append(block)
        size_bytes += block.data.size_bytes if block.data else 0
        if size_bytes >= WRITE_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
