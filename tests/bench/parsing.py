"""How reading a tool call and compiling a schema grow with their size: `python -m tests.bench.parsing`.

It exits non-zero if ten times the size takes more than fifteen times the CPU time.
"""

import sys
import time
from functools import partial

from tests.bench.common import Row
from tests.workers.text.planning import real, talk
from tests.workers.text.reading import layout_of, read, tool, written
from workers.text.chat.formats import NAMES

MOST_RATIO = 15
ROUNDS = 3
TOKEN_BYTES = 4
LINE = '    if count < limit:\n        print("<b>%d</b>" % count)\n'
TOOLS = [tool("f", {"type": "object", "properties": {"v": {"type": "string"}}})]


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def reading_seconds(name, size_bytes):
    text = LINE * (size_bytes // len(LINE))
    data = written(name, text).encode()

    def work():
        tokens = (data[at : at + TOKEN_BYTES] for at in range(0, len(data), TOKEN_BYTES))
        assert read(layout_of(NAMES[name], TOOLS), tokens).values == [("f", {"v": text})]

    return cpu_seconds(work)


def compiling_seconds(properties):
    schema = {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(properties)}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return cpu_seconds(lambda: real("qwen3").plan(talk("user:A"), response_format=wanted))


def growth(measure, seconds, small):
    before, after = map(min, zip(*((seconds(small), seconds(10 * small)) for _ in range(ROUNDS)), strict=True))
    ratio = after / before
    return Row(
        measure, f"{after:.2f} s", f"{before:.3f} s", f"{ratio:.1f}", f"{MOST_RATIO} or less", ratio <= MOST_RATIO
    )


def rows():
    for name in sorted({each.name for each in NAMES.values()}):
        yield growth(f"A call in `{name}`, 1 MB against 100 KB", partial(reading_seconds, name), 100_000)
    yield growth("A schema of 3,000 optional properties against 300", compiling_seconds, 300)


def main():
    print("| Measure | Large | Small | Ratio | Target | |\n|---|---|---|---|---|---|")
    missed = False
    for row in rows():
        print(row, flush=True)
        missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
