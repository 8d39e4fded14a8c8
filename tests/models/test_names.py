import pytest

from router.config import Config
from router.config.schema import Settings
from router.errors import ApiError
from router.models.names import Names


@pytest.fixture
def names(tmp_path):
    return lambda **registry: Names(Config(Settings.model_validate(registry), tmp_path / "registry.yaml"))


def refusal(names, name):
    with pytest.raises(ApiError) as caught:
        names.resolve(name)
    assert caught.value.status == 404
    return caught.value.message


def test_an_aliass_defaults_lie_over_its_models(names):
    entry = {"model": "a/b", "defaults": {"voice": "x", "speed": 1}, "aliases": {"slow": {"speed": 0.5}}}
    target = names(models={"voice": entry}).resolve("slow")
    assert (target.model.name, target.defaults) == ("voice", {"voice": "x", "speed": 0.5})


def test_case_is_ignored_only_where_that_leaves_one_name(names):
    known = names(models={name: {"model": "a/b"} for name in ("Whisper", "chat", "Chat")})
    assert [known.resolve(name).model.name for name in ("whisper", "chat", "Chat")] == ["Whisper", "chat", "Chat"]
    assert "'Chat' or 'chat'" in refusal(known, "CHAT")
    assert "Did you mean 'Whisper'?" in refusal(known, "wisper")


def test_anything_may_be_named_only_on_loopback_with_no_registry(names, tmp_path):
    assert not Names(Config(Settings())).resolve("owner/name").model.listed
    assert Names(Config(Settings())).resolve(str(tmp_path)).model.folder == tmp_path
    for closed in (names(), Names(Config(Settings(host="0.0.0.0")))):
        assert refusal(closed, "owner/name") and refusal(closed, str(tmp_path))


def test_a_glob_allows_hub_ids_and_listed_weights_keep_their_one_worker(names):
    known = names(allow_unlisted=["mlx-community/*"], models={"voice": {"model": "mlx-community/Kokoro"}})
    assert known.resolve("mlx-community/Other").model.entry.model == "mlx-community/Other"
    assert known.resolve("mlx-community/Kokoro").model.name == "voice"
    for name in ("other/model", "mlx-community/../x", "mlx-community/a b", "mlx-community/\0", "x" * 5000):
        assert refusal(known, name)


def test_an_allowed_folder_cannot_be_left_by_dots_or_links(names, tmp_path):
    for folder in ("models/one", "private"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "models/link").symlink_to(tmp_path / "private")
    (tmp_path / "models/loop").symlink_to(tmp_path / "models/loop")
    known = names(allow_unlisted=["./models"])
    assert {known.resolve(name).model.name for name in ("models/one", "./models/one/")} == {f"{tmp_path}/models/one"}
    for name in ("models/../private", "models/link", "models/loop", "models/absent", str(tmp_path / "private")):
        assert refusal(known, name)


def test_a_route_finds_the_default_of_a_kind_that_serves_it(names):
    known = names(models={"eyes": {"model": "a/b"}}, default_models={"vlm": "eyes"})
    assert (known.default_for("/v1/chat/completions"), known.default_for("/v1/audio/speech")) == ("eyes", None)


def test_latest_means_the_name_itself_unless_a_model_has_that_very_name(names):
    known = names(models={name: {"model": f"a/{name[-1]}"} for name in ("chat", "old", "old:latest")})
    assert [known.resolve(name).name for name in ("Chat:latest", "old:latest", "OLD:Latest")] == ["chat"] + [
        "old:latest"
    ] * 2
    assert refusal(known, "chat:v2") and Names(Config(Settings())).resolve("a/b:latest").name == "a/b"


def test_an_aliass_priority_is_no_request_field_unless_it_is_a_number(names):
    known = names(models={"a": {"model": "a/b", "aliases": {"now": {"priority": "High"}, "own": {"priority": 3}}}})
    assert (known.resolve("now").priority, known.resolve("now").defaults) == ("high", {})
    assert (known.resolve("own").priority, known.resolve("own").defaults) == (None, {"priority": 3})


def test_a_glob_holds_under_a_folder_with_brackets_in_its_name(tmp_path):
    (tmp_path / "Disk [1]/models/one").mkdir(parents=True)
    config = Config(Settings(allow_unlisted=["./models/*"]), tmp_path / "Disk [1]/registry.yaml")
    assert Names(config).resolve("models/one").model.folder == tmp_path / "Disk [1]/models/one"
