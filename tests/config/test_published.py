"""The schema, the examples and the manual keep up with the code."""

import json
import re
from pathlib import Path

import pytest
import typer
import yaml
from jsonschema import Draft202012Validator

from router.cli import build_app
from router.config import Sources, load
from router.config.schema import Entry, Settings, json_schema

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "config").glob("*.yaml"))
SCHEMA = json.loads((ROOT / "config/registry.schema.json").read_text())


def test_the_committed_schema_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    assert json_schema() == SCHEMA, "Run: python -m router.config > config/registry.schema.json"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_loads_and_fits_the_schema_that_it_names(path):
    assert path.read_text().startswith("# yaml-language-server: $schema=registry.schema.json\n")
    Draft202012Validator(SCHEMA).validate(yaml.safe_load(path.read_text()))
    environ = {name: name.lower() for name in re.findall(r"\$\{(\w+_KEY)\}", path.read_text())}
    assert load(Sources(path, environ=environ)).models


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("port: ${HTTP_PORT}\neviction: ${POLICY}\nidle_ttl: off\nmax_queue: '5'", True),
        ("models: {a: {command: [serve, -c, 4096, '${PORT}'], aliases: {b: null}}}", True),
        ("idle_tl: 5", False),
        ("port: many", False),
        ("models: {a: {model: a/b, kind: speech}}", False),
        ("models: {a: {pinned: true}}", False),
    ],
)
def test_an_editor_flags_mistakes_and_nothing_else(text, is_valid):
    assert Draft202012Validator(SCHEMA).is_valid(yaml.safe_load(text)) is is_valid


def test_every_key_has_a_row_in_the_manual():
    first_cells = " ".join(re.findall(r"(?m)^\|([^|]+)\|", (ROOT / "docs/configuration.md").read_text()))
    keys = {*Settings.model_fields, *Entry.model_fields, "openblas", "float32", "MLX_SWAP_STATE_DIR"}
    assert not {key for key in keys if f"`{key}`" not in first_cells}


def test_every_command_and_flag_is_in_the_manual():
    manual = (ROOT / "docs/commands.md").read_text()
    commands = typer.main.get_command(build_app()).commands
    flags = {flag for each in commands.values() for param in each.params for flag in param.opts if flag[0] == "-"}
    assert not {flag for flag in flags if flag not in manual}
    assert not {name for name in commands if not re.search(rf"(`|mlx-swap ){name}\b", manual)}


def test_the_manuals_registries_load(read):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL)
    assert blocks and all(read(block, {"STUDIO_KEY": "key"}).models for block in blocks)
