"""Sizes and durations as people write and read them."""

import re

_NUMBER = r"(\d{1,18}(?:\.\d*)?|\.\d+)"
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SPELLINGS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split()}
_DURATION_PART = re.compile(rf"(?<![\d.]){_NUMBER}\s*({'|'.join(_SECONDS)})(?![a-z])\s*")


def parse_size(text: str, machine_bytes: int) -> int:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z%]*)", text.strip().lower())
    if match and (number := float(match[1])) > 0:
        if match[2] == "%" and number <= 100:
            return int(machine_bytes * number / 100)
        if match[2] in _BYTES:
            return round(number * _BYTES[match[2]])
        # A small bare number was surely meant in some unit, and there is no telling which.
        if not match[2] and number >= 10**6:
            return int(number)
    raise ValueError("this is not a size. Write it like 512MB, 1.5GB, 8GiB or 50%")


def parse_duration(text: str) -> float:
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    if plain and not _DURATION_PART.sub("", plain):
        return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(plain))
    raise ValueError("this is not a duration. Write seconds, or like 90s, 15m or 1h30m")


def format_size(size_bytes: float) -> str:
    if size_bytes >= 999.5 * 10**6:
        return f"{size_bytes / 10**9:.1f} GB"
    if size_bytes >= 999.5 * 10**3:
        return f"{size_bytes / 10**6:.0f} MB"
    return f"{size_bytes / 10**3:.0f} KB" if size_bytes >= 10**3 else f"{size_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest}s" if rest and minutes < 10 else f"{minutes}m"
    return f"{minutes // 60}h{minutes % 60}m".replace("h0m", "h")
