import json
import subprocess
import sys

import numpy as np

from workers.contract.voices import OPENAI_VOICES, list_voices, nearest_voice


def test_voices_are_found_in_files_archives_and_the_config(tmp_path):
    (tmp_path / "voices").mkdir()
    (tmp_path / "voices" / "af_heart.safetensors").touch()
    np.savez(tmp_path / "voices.npz", kitten=np.zeros(1))
    (tmp_path / "config.json").write_text(json.dumps({"talker_config": {"spk_id": {"ryan": 1}}}))
    assert list_voices(tmp_path) == ["af_heart", "kitten", "ryan"]


def test_a_missing_or_damaged_folder_has_no_voices(tmp_path):
    (tmp_path / "config.json").write_text("[")
    (tmp_path / "voices.npz").write_text("not an archive")
    assert list_voices(tmp_path) == list_voices(tmp_path / "absent") == []


def test_openais_voices_map_to_english_ones_of_the_same_kind():
    voices = ["de-Spk0_man", "en-Carter_man", "en-Emma_woman", "fr-Spk1_woman"]
    assert (nearest_voice("onyx", voices), nearest_voice("nova", voices)) == ("en-Carter_man", "en-Emma_woman")
    assert nearest_voice("alloy", ["af_alloy", "af_heart"]) == "af_alloy"
    assert {nearest_voice(name, ["ryan", "serena"]) for name in OPENAI_VOICES} == {"ryan", "serena"}
    assert nearest_voice("alloy", []) is None


def test_listing_voices_needs_only_the_standard_library(request):
    command = [sys.executable, "-S", "-c", "import workers.contract.voices"]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == 0
