"""The registry file, environment variables and flags, resolved into one immutable `Config`.

`loading` takes these steps: `document` reads the YAML, `variables` fills in `${NAME}`, `schema` gives each key its
type, `checks` applies the rules that span keys, and `resolved` is the result.

`llama_swap` converts that program's config.
"""

from router.config.document import ConfigError as ConfigError
from router.config.loading import Sources as Sources
from router.config.loading import load as load
from router.config.resolved import Config as Config
from router.config.resolved import Key as Key
from router.config.resolved import Model as Model
