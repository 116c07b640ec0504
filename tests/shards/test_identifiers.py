import pytest

from embryo_dist.shards.identifiers import among, loose


@pytest.mark.parametrize(
    "spellings",
    [
        ["P000012", "P-000012", "p 12", "P_12.", "#P12", "P\u201112"],
        ["2019/034", "2019-34", "2019 - 034", "2019_34"],
        ["O'Neil, A", "ONeil A", "oneila"],
        ["12", "12.0", "0012"],
    ],
)
def test_punctuation_and_spacing_do_not_make_another_id(spellings):
    assert len(set(map(loose, spellings))) == 1


def test_punctuation_between_digits_tells_ids_apart():
    names = ["1-23", "12-3", "123", "1-2-3", "P123", "?", "*"]
    assert len(set(map(loose, names))) == len(names)


def test_an_id_typed_without_its_punctuation_may_be_the_same():
    assert among(["12034", "12 034", "120-34", "99"], ["12-034"]) == {"12034", "12 034"}
    assert among(["1-23", "12-3", "1-24"], ["123"]) == {"1-23", "12-3"}
