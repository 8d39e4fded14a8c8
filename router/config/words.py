"""A command's text as arguments, read as a shell reads quotes, comments and backslashes.

A command is often pasted from a script or a web page. So a line's closing backslash may have spaces or a comment after
it, the lines may have been joined into one, and a space may be a no-break one.
"""

import re

# Stands where a line of the file ended, since YAML joins the lines of a folded value. No YAML file may contain it.
LINE_END = "\x1e"

_PIECE = re.compile(
    rf"""
      (?P<gap> [ \t\n\xa0{LINE_END}]+ | \\ [ \t\xa0]* (?=[\n{LINE_END}]|\Z) | \\ [ ]+ (?=[-\#]) )
    | '(?P<single> [^']* )'
    | "(?P<double> (?:[^"\\]|\\.)* )"
    | \\(?P<escaped> . )
    | (?P<plain> [^ \t\n\xa0{LINE_END}'"\\]+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_REST_OF_LINE = re.compile(rf"[^\n{LINE_END}]*")


def mark_line_ends(value: str, written: str) -> str:
    """`written` is the value as it stands in the file."""
    lines = [line.strip() for line in written.split("\n")]
    if re.match(r"(&\S+\s+)?[>|]", lines[0]):
        lines = lines[1:]
    pieces, position = [], 0
    for number, line in enumerate(lines[:-1]):
        text = line.lstrip("'\"") if number == 0 and written[0] in "'\"" else line
        if text and (found := value.find(text, position)) >= 0:
            pieces.append(value[position : found + len(text)] + LINE_END)
            position = found + len(text)
    return "".join(pieces) + value[position:]


def split(command: str) -> list[str]:
    """Raises ValueError."""
    words: list[str] = []
    position, is_in_word, is_line_start = 0, False, True
    while position < len(command):
        if not is_in_word and command[position] == "#":
            position += len(_comment(command, position, is_line_start))
            continue
        piece = _PIECE.match(command, position)
        if piece is None:
            raise ValueError("no closing quotation")
        position = piece.end()
        if piece.lastgroup == "gap":
            is_in_word, is_line_start = False, is_line_start or "\n" in piece[0] or LINE_END in piece[0]
            continue
        text = piece[piece.lastgroup or 0].replace(LINE_END, "")
        if piece.lastgroup == "double":
            text = re.sub(r'\\(["\\])|\\\n', lambda match: match[1] or "", text)
        if is_in_word:
            words[-1] += text
        else:
            words.append(text)
        is_in_word, is_line_start = True, False
    return words


def _comment(command: str, position: int, is_line_start: bool) -> str:
    match = _REST_OF_LINE.match(command, position)
    comment = match[0] if match else "#"
    if not is_line_start and re.match(r"#\w", comment):
        raise ValueError("a word starts with #. Put quotes around it, or a space after the # to make it a comment")
    return comment
