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
_COMMENT_LINE = re.compile(rf"#[^\n{LINE_END}]*")
# In the middle of a line, a word such as the colour #fff is an argument.
_REMARK = re.compile(rf"#+(?!\S)[^\n{LINE_END}]*")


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
        if not is_in_word and (comment := (_COMMENT_LINE if is_line_start else _REMARK).match(command, position)):
            position = comment.end()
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
