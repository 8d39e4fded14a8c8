import pytest

from router.models import quants

FILES = [f"m-{quant}.gguf" for quant in ("Q2_K", "Q2_K_L", "Q4_K_M", "UD-Q4_K_XL", "Q8_0", "IQ4_XS")]
FILES += ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "imatrix_unsloth.gguf", "README.md"]
FILES += ["mmproj-BF16.gguf", "mmproj-F16.gguf"]


@pytest.mark.parametrize(
    "quant, stem",
    [("q2_k", "m-Q2_K"), ("Q4_K_XL", "m-UD-Q4_K_XL"), ("UD-Q4_K_XL", "m-UD-Q4_K_XL"), ("bf16", "BF16/m-BF16")],
)
def test_a_quantization_means_one_model(quant, stem):
    assert quants.candidates(quants.models(FILES), quant) == [stem]


def test_with_none_named_the_usual_one_is_first_and_the_projector_is_in_half_precision():
    assert quants.candidates(quants.models(FILES), None) == ["m-Q4_K_M", "m-IQ4_XS", "m-Q8_0", "m-Q2_K", "BF16/m-BF16"]
    assert quants.projector(FILES) == "mmproj-F16.gguf"


def test_a_missing_or_ambiguous_one_gets_the_choices():
    with pytest.raises(LookupError, match=r"no Q4_K\. .*BF16, IQ4_XS, Q2_K, Q2_K_L, Q4_K_M, Q8_0, UD-Q4_K_XL$"):
        quants.candidates(quants.models(FILES), "Q4_K")
    for quant in ("Q4_0", None):
        with pytest.raises(LookupError, match=r"several .*large-Q4_0, small-Q4_0$"):
            quants.candidates(["large-Q4_0", "small-Q4_0"], quant)
