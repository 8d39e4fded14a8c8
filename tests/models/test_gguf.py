import gguf as library
import pytest

from router.config import Config
from router.config.schema import Entry, Settings
from router.models import gguf
from router.models.llama_cpp import served
from router.models.locate import locate
from tests.support.tiny_gguf import CONTEXT, WIDTH, write_gguf


def model(home, source, **entry):
    return served(Config(Settings(), home / "registry.yaml").model("name", Entry(model=source, **entry)))


def test_the_header_and_the_tables_agree_with_the_gguf_package(tmp_path):
    path = write_gguf(tmp_path / "a.gguf")
    header, tensors = gguf.read(path), library.GGUFReader(path).tensors
    assert (header.parameter_count, header.least_bytes) == (
        sum(each.n_elements for each in tensors),
        path.stat().st_size,
    )
    assert gguf.BLOCKS.items() <= library.GGML_QUANT_SIZES.items()
    assert all(
        library.LlamaFileType(number).name.partition("_")[2] == name for number, name in gguf.QUANTIZATIONS.items()
    )


@pytest.mark.parametrize("offset", [8, 16, 24])
def test_a_header_with_a_huge_count_is_refused_at_once(tmp_path, offset):
    data = bytearray(write_gguf(tmp_path / "a.gguf").read_bytes())
    data[offset : offset + 8] = b"\xff" * 8
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises((ValueError, EOFError)):
        gguf.read(tmp_path / "a.gguf")


def test_a_gguf_model_is_described_and_its_contexts_cache_is_counted(home):
    write_gguf(home / "Disk [1]/a.gguf")
    found = locate(model(home, "./Disk [1]"))
    assert (found.context_length, found.capabilities) == (CONTEXT, ("completion", "tools"))
    assert (found.details.format, found.details.family, found.details.quantization) == ("gguf", "llama", "F32")
    assert found.cache_bytes == CONTEXT * WIDTH * 2 * 2
    assert locate(model(home, "./Disk [1]", options={"context_length": 64})).context_length == 64


def test_the_kind_follows_the_header_and_a_projector_beside_it(home):
    write_gguf(home / "vectors/a.gguf", pooling="MEAN")
    write_gguf(home / "eyes/a.gguf")
    write_gguf(home / "eyes/mmproj-a.gguf")
    vectors, eyes = model(home, "./vectors"), model(home, "./eyes")
    assert (vectors.entry.kind, locate(vectors).capabilities) == ("embedding", ("embedding",))
    assert eyes.entry.kind == "vlm" and "vision" in locate(eyes).capabilities
    assert "--mmproj" not in model(home, "./eyes", kind="chat").entry.command
