"""Tables of values per state, for a utility's parameters."""

import pytest

import occupax as ox
from occupax.readers.by_label import read_labelled_values

GROUPS_CSV = "State,Wing\nlobby,front\nshop,front\nvault,back\n"


@pytest.fixture
def read_groups(tmp_path):
    def read_groups(text):
        (tmp_path / "wings.csv").write_text(text)
        return read_labelled_values(tmp_path / "wings.csv", "groups")

    return read_groups


def test_read_labelled_values_skips_blank_lines_and_notes(read_groups):
    text = GROUPS_CSV.replace("shop", "  \n# Checked\nshop") + "Source: the floor plan"
    assert read_groups(text) == {"lobby": "front", "shop": "front", "vault": "back"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GROUPS_CSV + "cafe,Front", "line 5: the group 'Front' is spelt 'front'"),
        (GROUPS_CSV.replace("State", "Room"), "is 'Room, Wing'. Required columns: state"),
        (GROUPS_CSV.replace("shop,front", "shop,"), "line 3 .*wing is empty"),
    ],
)
def test_read_labelled_values_reports_the_location_and_cause(read_groups, text, message):
    with pytest.raises(ox.InputError, match=message):
        read_groups(text)
