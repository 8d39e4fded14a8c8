import textwrap

import pytest

from router.config import Sources, load


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Loads text or bytes as `registry.yaml`, with no environment but the one given."""
    monkeypatch.chdir(tmp_path)

    def read(content, environ=None, **sources):
        path = (tmp_path / "registry.yaml").relative_to(tmp_path)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return load(Sources(path, environ=environ or {}, **sources))

    return read
