import pytest

from router.config import Config
from router.config.hub_names import HubName
from router.config.schema import Entry, Settings


@pytest.mark.parametrize(
    "text, meant",
    [
        ("a/b", "a/b"),
        ("a/b:latest", "a/b"),
        ("hf.co/a/b", "a/b"),
        ("HTTPS://www.huggingface.co/a/b/?library=mlx#use", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/v2.1/folder", "a/b@v2.1"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F5", "a/b@refs/pr/5"),
        ("https://huggingface.co/a/b/tree/refs/pr/5", "a/b@refs/pr/5"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("hf.co/a/b-GGUF:Q4_K_M", "a/b-GGUF:Q4_K_M"),
        ("https://huggingface.co/a/b/resolve/main/big/b-Q8_0-00002-of-00003.gguf?download=true", "a/b:big/b-Q8_0"),
    ],
)
def test_each_form_of_a_name_means_the_same_model_as_its_plain_form(text, meant):
    assert str(HubName.parse(text)) == meant and HubName.parse(meant) == HubName.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "b",
        "a/b/c",
        "a/b.gguf",
        "a/b@../../x",
        "a/b:../x",
        "hf.co/a/b/tree/..%2Fx",
        "https://example.org/a/b",
        "hf.co/b",
    ],
)
def test_other_text_is_no_name_on_the_hub(text):
    assert HubName.parse(text) is None


def test_an_entry_that_is_written_as_an_address_is_the_same_model():
    config = Config(Settings())
    address, plain = Entry(model="https://huggingface.co/a/b/tree/v2"), Entry(model="a/b", revision="v2")
    assert config.model("m", address).identity == config.model("m", plain).identity
