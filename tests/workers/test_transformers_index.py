import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Prints how many of transformers' model files were read as text, and a digest of all that it offers for import.
SCRIPT = """
import hashlib, sys
opened = []
sys.addaudithook(lambda event, args: event == "open" and "/modeling_" in str(args[0]) and opened.append(args[0]))
if sys.argv[1] == "cached":
    from workers.runtime import transformers_index
    transformers_index.install()
import transformers, transformers.models
offered = [sorted(each._class_to_module.items()) for each in (transformers, transformers.models)]
print(len(opened), hashlib.sha256(repr(offered).encode()).hexdigest())
"""


@pytest.fixture
def imported(tmp_path):
    def run(mode):
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "PYTHONHASHSEED": "0"}
        output = subprocess.run([sys.executable, "-c", SCRIPT, mode], env=env, capture_output=True, check=True).stdout
        count, digest = output.split()
        return int(count), digest

    return run


def test_a_second_import_reads_no_model_files_offers_the_same_and_survives_a_damaged_cache(imported, tmp_path):
    plain_count, offered = imported("plain")
    assert imported("cached")[1] == offered
    count, digest = imported("cached")
    assert digest == offered
    assert count < plain_count / 20
    (file,) = tmp_path.rglob("transformers-index-*")
    file.write_bytes(file.read_bytes()[:100])
    assert imported("cached")[1] == offered
