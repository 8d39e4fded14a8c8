"""For `mlx-swap show`: prints the format of the `template` and `declared` parser in the JSON on standard input."""

import json
import sys

from workers.text.chat.formats import detect

asked = json.load(sys.stdin)
# The markers that a template writes are among its model's tokens.
print(detect(asked["template"], asked["template"], asked["declared"]).name)
