"""`python -m router.config` prints the registry's JSON Schema."""

import json

from router.config.schema import json_schema

print(json.dumps(json_schema(), indent=2))
